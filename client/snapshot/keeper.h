#pragma once

#include <string>
#include <string_view>
#include <thread>

#include "base/unique_fd.h"
#include "client/client.h"
#include "client/snapshot/job_files.h"

namespace gradbus::client::snapshot {

// Holds a job's snapshots on this node for its launcher, so that they outlast all ranks at once,
// and the daemon too. Its thread follows the daemon's list, and reconnects when the daemon is lost.
class Keeper {
 public:
  // The launcher sets this variable to announcement() for its ranks. After a restart of the daemon
  // they then wait for the launcher's files, rather than conclude that there is no snapshot.
  static constexpr const char* kVariable = "GRADBUS_SNAPSHOT_KEEPER";

  // Borrows `client`.
  Keeper(gradbus_client& client, std::string_view ticket);
  ~Keeper();

  std::string announcement() const { return announcement_; }
  // Returns whether this process's launcher keeps the snapshots of `job` on that daemon.
  static bool IsAnnounced(const shm::HoldSnapshots& job, const Connection& connection);

 private:
  Keeper(gradbus_client& client, const shm::HoldSnapshots& job);
  void Attach();
  void Run(const std::stop_token& stop);

  gradbus_client& client_;
  const std::string announcement_;
  JobFiles files_;
  const UniqueFd stop_;  // An eventfd.
  UniqueFd changes_;     // Closed while there is no daemon.
  std::jthread thread_;
};

}  // namespace gradbus::client::snapshot
