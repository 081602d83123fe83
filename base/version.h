#pragma once

namespace gradbus {

inline constexpr const char* kVersion = "0.4.0";

}  // namespace gradbus
