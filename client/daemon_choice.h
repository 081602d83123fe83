// Chooses the private daemon that a process uses, so that all ranks of a job meet at one.
#pragma once

#include <memory>
#include <string_view>

#include "base/unique_fd.h"
#include "client/private_settings.h"

namespace gradbus::client {

// A private daemon, which need not be running.
struct PrivateDaemon {
  PrivateSettings settings;
  std::string socket;
  // The locked file from which the job's later ranks read these settings, if it has any.
  UniqueFd job_file;
};

// Returns the daemon that made $GRADBUS_TICKET, or else that of the job's first rank on this node,
// or else the one with this process's own settings.
//
// Both functions throw if this process has set one of the daemon's settings to another value than
// the job's daemon has. For a variable of NCCL or UCX, they only warn.
std::shared_ptr<const PrivateDaemon> ChoosePrivateDaemon();
// Returns the daemon that made `ticket`, or null if that was none of this user's on this node.
std::shared_ptr<const PrivateDaemon> PrivateDaemonOfTicket(std::string_view ticket);

}  // namespace gradbus::client
