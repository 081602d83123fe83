// Finding a daemon, and starting a private one if there is none.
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

// Tries `chosen`, else $GRADBUS_SOCKET, and then no other. Without either it tries the system's
// daemon, then this user's private one, which it starts if need be.
FoundDaemon FindDaemon(const std::optional<std::string>& chosen);
// Tries this user's private daemon only.
FoundDaemon FindPrivateDaemon();

}  // namespace gradbus::client
