#pragma once

namespace gradbus {

inline constexpr char kVersion[] = "0.1.0";

}  // namespace gradbus
