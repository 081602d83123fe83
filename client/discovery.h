// Finds the daemon that a client should use, and starts a private one if there is none.
#pragma once

#include <optional>
#include <string>

#include "base/unique_fd.h"

namespace gradbus::client {

struct FoundDaemon {
  std::string path;
  UniqueFd socket;
  bool is_private = false;
};

// Connects to `chosen` or else $GRADBUS_SOCKET, if either is set. Otherwise it tries the system's
// daemon, and then calls FindPrivateDaemon().
FoundDaemon FindDaemon(const std::optional<std::string>& chosen);
// Connects to this user's private daemon, which it starts if none is running.
FoundDaemon FindPrivateDaemon();

}  // namespace gradbus::client
