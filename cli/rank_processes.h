#pragma once

#include <csignal>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "base/clock.h"

namespace gradbus::cli {

// The processes of `gradbus run`. It passes signals on to them, and stops all when one fails.
//
// Each rank leads a session, so that it can read the terminal, and one signal reaches its children
// too. The terminal's signals therefore reach only this process.
class RankProcesses {
 public:
  // Blocks all signals. Ranks that are told to end are killed after `grace_period`. `on_exit` is
  // called with each rank that ends while others are running.
  RankProcesses(Milliseconds grace_period, std::function<void(int)> on_exit);

  // `arguments` ends with null.
  void Start(int rank, const std::vector<char*>& arguments);
  // Waits for all ranks, and returns the exit code of the first that failed as a shell would, or 0.
  int Supervise();

 private:
  void OnSignal(const siginfo_t& info);
  void Suspend(const siginfo_t& info);
  bool Reap(pid_t which);
  void BeginToEnd(int exit_code);
  void Send(int signal) const;

  const Milliseconds grace_period_;
  const std::function<void(int)> on_exit_;
  sigset_t inherited_mask_{};
  std::map<pid_t, int> running_;
  // The process groups of ranks that have ended in the grace period. A rank may be only a shell
  // script, whose child is still saving a checkpoint.
  std::set<pid_t> remaining_groups_;
  Time kill_time_ = kNever;
  int exit_code_ = 0;
};

}  // namespace gradbus::cli
