// `gradbus run`: starts one process for each rank, and supervises them.
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>

#include "base/error.h"
#include "cli/commands.h"
#include "gradbus.hpp"

namespace gradbus::cli {
namespace {

// How long a rank may take to end once it is told to.
constexpr unsigned kGraceSeconds = 5;
constexpr int kCannotRun = 127;
constexpr int kSignalBase = 128;

// NOLINTBEGIN(concurrency-mt-unsafe): the client's thread reads no environment.
void Export(const char* name, const std::string& value, bool overwrite = true) {
  setenv(name, value.c_str(), overwrite ? 1 : 0);
}

std::string DescribeEnd(int status) {
  if (WIFEXITED(status)) return fmt::format("exited with code {}", WEXITSTATUS(status));
  return fmt::format("was ended by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}
// NOLINTEND(concurrency-mt-unsafe)

int CpusPerRank(int ranks) {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? std::max(1, CPU_COUNT(&cpus) / ranks) : 1;
}

// The ranks' processes. Each leads a process group, so one signal reaches its children too.
class Children {
 public:
  Children() {
    // If SIGCHLD were ignored, as the parent may have left it, the ranks would end unseen.
    std::signal(SIGCHLD, SIG_DFL);
    sigemptyset(&awaited_);
    for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGALRM})
      sigaddset(&awaited_, signal);
    pthread_sigmask(SIG_BLOCK, &awaited_, &inherited_);
  }

  void Start(int rank, const std::vector<char*>& arguments) {
    Export("GRADBUS_RANK", std::to_string(rank));
    const pid_t pid = fork();
    if (pid < 0) ThrowSystemError(errno, "start a rank");
    if (pid == 0) {
      setsid();
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      pthread_sigmask(SIG_SETMASK, &inherited_, nullptr);
      execvp(arguments[0], arguments.data());
      fmt::println(stderr, "gradbus: cannot run {:?}: {}", std::string_view(arguments[0]),
                   DescribeErrno(errno));
      _exit(kCannotRun);
    }
    running_[pid] = rank;
  }

  int Supervise() {
    while (!running_.empty()) {
      siginfo_t info{};
      const int signal = sigwaitinfo(&awaited_, &info);
      if (signal == SIGCHLD) {
        // The signal names the rank that ended first. It is reaped first, since its code counts.
        Reap(info.si_pid);
        while (Reap(-1)) {
        }
      } else if (signal > 0) {
        Stop(signal == SIGALRM || exit_code_ != 0 ? SIGKILL : signal, kSignalBase + signal);
      }
    }
    return exit_code_;
  }

 private:
  bool Reap(pid_t which) {
    int status = 0;
    const pid_t pid = waitpid(which, &status, WNOHANG);
    const auto ended = running_.extract(pid);
    if (!ended || (status == 0 && exit_code_ == 0)) return pid > 0;
    // Kills what a failed rank has left behind, such as its data loaders.
    kill(-pid, SIGKILL);
    if (exit_code_ != 0) return true;
    fmt::println(stderr, "gradbus: rank {} (pid {}) {}{}", ended.mapped(), pid, DescribeEnd(status),
                 running_.empty() ? "" : "; stopping the others");
    Stop(SIGTERM, WIFEXITED(status) ? WEXITSTATUS(status) : kSignalBase + WTERMSIG(status));
    return true;
  }

  void Stop(int signal, int exit_code) {
    if (exit_code_ == 0) {
      exit_code_ = exit_code;
      alarm(kGraceSeconds);
    }
    for (const auto& [pid, rank] : running_) {
      // A rank that has only just been forked leads no process group yet.
      if (kill(-pid, signal) != 0) kill(pid, signal);
    }
  }

  sigset_t awaited_{};
  sigset_t inherited_{};
  std::map<pid_t, int> running_;
  int exit_code_ = 0;
};

}  // namespace

int RunRanks(int ranks, std::vector<std::string> command,
             const std::optional<std::string>& socket) {
  if (socket) Export("GRADBUS_SOCKET", *socket);
  // This client also keeps a private daemon from exiting while the ranks start.
  const Client client;
  Export("GRADBUS_TICKET", client.CreateTicket());
  Export("GRADBUS_WORLD_SIZE", std::to_string(ranks));
  Export("GRADBUS_LOCAL_WORLD_SIZE", std::to_string(ranks));
  // Otherwise each rank's framework would take every core.
  Export("OMP_NUM_THREADS", std::to_string(CpusPerRank(ranks)), /*overwrite=*/false);

  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  Children started;
  for (int rank = 0; rank < ranks; ++rank) started.Start(rank, arguments);
  return started.Supervise();
}

}  // namespace gradbus::cli
