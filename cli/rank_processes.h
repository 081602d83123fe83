#pragma once

#include <csignal>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/clock.h"
#include "cli/environment.h"
#include "cli/process_exit.h"

namespace gradbus::cli {

// The processes of `gradbus run`. It passes signals on to them, and stops them when the job ends.
//
// Each rank leads a session, so that it can read the terminal, and one signal reaches its children
// too. The terminal's signals therefore reach only this process. Only the main thread calls it.
class RankProcesses {
 public:
  using OnExit = std::function<void(const ProcessExit&)>;

  // Blocks all signals. Ranks that are told to end are killed after `grace_period`.
  RankProcesses(Milliseconds grace_period, OnExit on_exit);

  // Starts a process that dies with this one, and that keeps the descriptor `inherited`, if any.
  pid_t Spawn(std::vector<std::string> command, const Variables& variables,
              int inherited = -1) const;
  // Makes such a process a rank.
  void Add(int rank, pid_t pid) { running_[pid] = rank; }

  // Handles one signal, or returns at `deadline` or after Wake(), which any thread may call.
  void Wait(Time deadline);
  static void Wake();

  // Tells the ranks to end, unless they have been told.
  void End(int exit_code);
  // Whether End() or a signal has told them, and with which code as a shell would give it.
  bool ending() const { return exit_code_ != 0; }
  int exit_code() const { return exit_code_; }

  bool empty() const { return running_.empty(); }
  // Whether there is neither a rank nor a rank's child to wait for.
  bool done() const { return empty() && (remaining_groups_.empty() || kill_time_ == kNever); }
  // Whether this process has got that signal, and passed it on.
  bool has_forwarded(int signal) const { return forwarded_.contains(signal); }

 private:
  void OnSignal(const siginfo_t& info);
  void Suspend(const siginfo_t& info);
  bool Reap(pid_t which);
  void BeginToEnd(int exit_code);
  void Send(int signal) const;

  const Milliseconds grace_period_;
  const OnExit on_exit_;
  sigset_t inherited_mask_{};
  std::map<pid_t, int> running_;
  // The process groups of ranks that have ended in the grace period. A rank may be only a shell
  // script, whose child is still saving a checkpoint.
  std::set<pid_t> remaining_groups_;
  std::set<int> forwarded_;
  Time kill_time_ = kNever;
  int exit_code_ = 0;
};

}  // namespace gradbus::cli
