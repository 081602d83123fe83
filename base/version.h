#pragma once

namespace gradbus {

inline constexpr const char* kVersion = "0.1.0";

}  // namespace gradbus
