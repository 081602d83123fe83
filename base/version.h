#pragma once

namespace gradbus {

inline constexpr const char* kVersion = "0.2.0";

}  // namespace gradbus
