// The version of the protocol between the library and the daemon.
#pragma once

#include <cstdint>

namespace gradbus::shm {

// Raise this with any change to shm/messages.h or to a layout in shm/. A library and a daemon that
// differ in it refuse each other. Hello and Reply never change, so that any two versions can do so.
inline constexpr uint64_t kProtocol = 42;

}  // namespace gradbus::shm
