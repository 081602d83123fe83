// Finds the daemon that a client should use, and starts a private one if there is none.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/unique_fd.h"
#include "client/daemon_choice.h"

namespace gradbus::client {

struct FoundDaemon {
  std::string path;
  UniqueFd socket;
  std::shared_ptr<const PrivateDaemon> private_daemon;  // Null for any other daemon.
};

// Connects to `chosen` or else $GRADBUS_SOCKET, if either is set. Otherwise it tries the system's
// daemon, and then the one that ChoosePrivateDaemon() returns.
FoundDaemon FindDaemon(const std::optional<std::string>& chosen);
// Connects to a private daemon, which it starts if it is not running.
FoundDaemon FindPrivateDaemon(std::shared_ptr<const PrivateDaemon> daemon);

// Returns the gradbusd that was installed with this code, or else whichever is on PATH.
std::string DaemonProgram();

}  // namespace gradbus::client
