#pragma once

namespace gradbus {

inline constexpr const char* kVersion = "0.3.0";

}  // namespace gradbus
