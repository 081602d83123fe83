#include "cli/rank_processes.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "cli/process_tree.h"

namespace gradbus::cli {
namespace {

constexpr int kCannotRun = 127;

sigset_t AllSignals() {
  sigset_t signals;
  sigfillset(&signals);
  return signals;
}

// Whether the parent has left the signal ignored, as nohup does. The ranks then inherit that.
bool IsIgnored(int signal) {
  struct sigaction action{};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

// Returns the strings as exec() takes them.
std::vector<char*> PointersTo(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& each) { return each.data(); });
  return pointers;
}

std::vector<std::string> EnvironmentWith(const Variables& variables) {
  std::vector<std::string> entries;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains(std::string(*entry, std::strcspn(*entry, "="))))
      entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

}  // namespace

RankProcesses::RankProcesses(Milliseconds grace_period, OnExit on_exit)
    : grace_period_(grace_period), on_exit_(std::move(on_exit)) {
  // If SIGCHLD were ignored, as the parent may have left it, the ranks would end unseen.
  std::signal(SIGCHLD, SIG_DFL);
  // This process then also hears of the end of a rank's orphans.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const sigset_t all = AllSignals();
  pthread_sigmask(SIG_BLOCK, &all, &inherited_mask_);
}

pid_t RankProcesses::Spawn(std::vector<std::string> command, const Variables& variables,
                           int inherited) const {
  std::vector<std::string> entries = EnvironmentWith(variables);
  const std::vector<char*> arguments = PointersTo(command);
  const std::vector<char*> environment = PointersTo(entries);
  const pid_t pid = fork();
  if (pid < 0) ThrowSystemError(errno, "start a rank");
  if (pid == 0) {
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pthread_sigmask(SIG_SETMASK, &inherited_mask_, nullptr);
    if (inherited >= 0) fcntl(inherited, F_SETFD, 0);
    execvpe(arguments[0], arguments.data(), environment.data());
    const int error = errno;
    const std::string_view program = arguments[0];
    Say(fmt::format("cannot run {:?}: {}{}", program, DescribeErrno(error),
                    program.ends_with(".py") ? "; put python before a script's name" : ""));
    _exit(kCannotRun);
  }
  return pid;
}

void RankProcesses::Wait(Time deadline) {
  const sigset_t all = AllSignals();
  const int left = PollTimeout(std::min(deadline, kill_time_));
  const timespec timeout = {.tv_sec = left / 1000, .tv_nsec = left % 1000 * 1'000'000L};
  siginfo_t info{};
  if (sigtimedwait(&all, &info, left < 0 ? nullptr : &timeout) > 0) OnSignal(info);
  std::erase_if(remaining_groups_, [](pid_t group) { return kill(-group, 0) != 0; });
  if (Clock::now() >= kill_time_) {
    Send(SIGKILL);
    kill_time_ = kNever;
  }
}

// Real-time signals queue, so this one cannot swallow one that is meant for the ranks.
void RankProcesses::Wake() { kill(getpid(), SIGRTMIN); }

void RankProcesses::OnSignal(const siginfo_t& info) {
  const int signal = info.si_signo;
  if (signal == SIGCHLD) {
    // The signal names the rank that ended first. It is reaped first, since its code counts.
    if (info.si_code > 0) Reap(info.si_pid);
    while (Reap(-1)) {
    }
    if (info.si_code > 0) return;
  }
  // This process has caused it, for example by writing to a closed pipe.
  if (info.si_code == SI_USER && info.si_pid == getpid()) return;
  Send(signal);
  forwarded_.insert(signal);
  if (IsIgnored(signal)) return;
  if (signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU) {
    Suspend(info);
  } else if (signal == SIGINT && exit_code_ != 0) {
    // A second Ctrl-C ends the grace period. `timeout` and others send their one signal twice.
    if (info.si_code == SI_KERNEL) kill_time_ = Clock::now();
  } else if (signal == SIGINT || signal == SIGTERM) {
    BeginToEnd(kSignalBase + signal);
  }
}

// Stops the ranks and this process, and returns when it is continued.
void RankProcesses::Suspend(const siginfo_t& info) {
  // The kernel discards the other stop signals in a session that has no shell.
  Send(SIGSTOP);
  const Time stopped = Clock::now();
  sigset_t signals;
  sigpending(&signals);
  // Raising a stop signal would discard a SIGCONT that has come already.
  if (sigismember(&signals, SIGCONT) == 1) return;
  sigemptyset(&signals);
  sigaddset(&signals, info.si_signo);
  raise(info.si_signo);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  sigpending(&signals);
  if (sigismember(&signals, SIGCONT) != 1) {
    // No shell controls this process either. Only a program that sent the signal can continue it.
    if (info.si_code == SI_KERNEL) return Send(SIGCONT);
    raise(SIGSTOP);
  }
  if (kill_time_ != kNever) kill_time_ += Clock::now() - stopped;
}

bool RankProcesses::Reap(pid_t which) {
  int status = 0;
  const pid_t pid = waitpid(which, &status, WNOHANG);
  const auto ended = running_.extract(pid);
  if (!ended) return pid > 0;
  if (ending()) {
    remaining_groups_.insert(pid);
  } else if (status != 0) {
    // Kills what a failed rank has left behind, such as its data loaders.
    KillProcessTree(pid);
  }
  on_exit_({ended.mapped(), pid, status});
  return true;
}

void RankProcesses::End(int exit_code) {
  if (ending()) return;
  Send(SIGTERM);
  BeginToEnd(exit_code);
}

void RankProcesses::BeginToEnd(int exit_code) {
  if (exit_code_ != 0) return;
  exit_code_ = exit_code;
  kill_time_ = Clock::now() + grace_period_;
  // A stopped rank would not see the signal that tells it to end.
  for (const auto& [pid, rank] : running_) {
    siginfo_t stop{};
    if (waitid(P_PID, pid, &stop, WSTOPPED | WNOHANG | WNOWAIT) == 0 && stop.si_pid != 0)
      kill(-pid, SIGCONT);
  }
}

void RankProcesses::Send(int signal) const {
  for (const auto& [pid, rank] : running_) {
    // A rank that has only just been forked leads no process group yet.
    if (kill(-pid, signal) != 0) kill(pid, signal);
  }
  for (const pid_t group : remaining_groups_) kill(-group, signal);
}

}  // namespace gradbus::cli
