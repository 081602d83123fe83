#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <span>

#include "cli/job_setup.h"
#include "cli/recovery/rank_report.h"
#include "client/connection.h"

namespace gradbus::cli {

// Asks the node's daemon what the ranks are doing, and replaces a private daemon that has died or
// frozen. While it is connected, the daemon counts the job as running.
class DaemonWatch {
 public:
  static constexpr Milliseconds kCheckInterval{250};

  // Borrows `job`. Throws if the daemon takes no new job.
  explicit DaemonWatch(const JobSetup& job);

  // The number by which the daemon knows this launcher's processes.
  uint64_t launcher_id() const { return request_.launcher; }

  // Adds the daemon's part to the reports of this node's ranks. A frozen daemon blocks it.
  void Fill(std::span<RankReport> reports);
  // Kills a private daemon that has been stopped for a while. Another thread calls it, at least
  // every kCheckInterval.
  void KillIfStopped();

 private:
  shm::JobReport Ask();
  void KillPrivateDaemon();

  const JobSetup& job_;
  shm::WatchJob request_;
  std::atomic<pid_t> private_pid_ = 0;  // 0 unless the daemon is private and visible from here.
  std::shared_ptr<client::Connection> connection_;
  uint32_t losses_ = 0;
  std::array<uint8_t, kMaxRanksPerNode> join_timeouts_{};  // By local rank.
  Time next_check_;
  int stopped_checks_ = 0;
};

}  // namespace gradbus::cli
