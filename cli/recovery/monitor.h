#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "cli/job_setup.h"
#include "cli/process_exit.h"
#include "cli/recovery/daemon_watch.h"
#include "cli/recovery/hang_detector.h"
#include "cli/recovery/launcher_group.h"
#include "cli/recovery/policy.h"

namespace gradbus::cli {

// Runs the policy on a thread of its own, since the daemon and the other launchers may block it,
// and the main thread must go on handling signals. It calls RankProcesses::Wake() after each
// update.
class Monitor {
 public:
  struct Decision {
    RecoveryPolicy policy;
    std::vector<ProcessExit> hung;  // Only the ranks and pids are set.
  };

  // Borrows `job` and `daemon`. `reports` are those of this node's ranks.
  Monitor(JobSetup& job, const RunOptions& options, DaemonWatch& daemon,
          std::vector<RankReport> reports);

  // Has the policy updated at once with these reports of this node's ranks.
  void Report(std::vector<RankReport> reports);
  Decision decision() const;
  // Waits until the thread has ended, which it does once this node has no part left in the job.
  bool AwaitEnd(Milliseconds timeout);

 private:
  void Run(const std::stop_token& stop);
  // Returns whether to go on.
  bool Update(std::vector<RankReport> own);

  const JobSetup& job_;
  DaemonWatch& daemon_;
  LauncherGroup launchers_;
  RecoveryPolicy policy_;
  HangDetector hangs_;

  mutable std::mutex mutex_;  // Guards the next four.
  std::vector<RankReport> reports_;
  bool has_news_ = false;
  Decision decision_;
  bool ended_ = false;
  std::condition_variable changed_;
  std::jthread thread_;
};

}  // namespace gradbus::cli
