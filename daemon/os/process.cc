#include "daemon/os/process.h"

#include <fcntl.h>
#include <malloc.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <vector>

namespace gradbus {
namespace {

void RaiseSoftLimit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(resource, &limit);
}

}  // namespace

void ForgetParent() {
  std::vector<int> inherited;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    inherited.push_back(std::stoi(entry.path().filename()));
  }
  for (const int fd : inherited) {
    if (fd > STDERR_FILENO) close(fd);
  }
  // The daemon must see the other ranks' GPUs too, but it sees a MIG instance only if this names
  // it.
  const char* visible = secure_getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && std::strstr(visible, "MIG-") == nullptr) {
    unsetenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe): there is no other thread.
  }
  for (int resource = 0; resource < RLIM_NLIMITS; ++resource) {
    // A core file would hold the memory of every job.
    if (resource != RLIMIT_CORE && resource != RLIMIT_STACK) RaiseSoftLimit(resource);
  }
  // The kernel narrows this to the cgroup's CPUs.
  cpu_set_t all;
  std::memset(&all, 0xFF, sizeof(all));
  sched_setaffinity(0, sizeof(all), &all);
}

UniqueFd OpenLogFile(const std::string& log) {
  return UniqueFd::Checked(open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600),
                           fmt::format("open the log {:?}", log));
}

UniqueFd Detach(const std::string& log) {
  const UniqueFd file = OpenLogFile(log);
  UniqueFd starter =
      UniqueFd::Checked(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0), "keep standard error");
  if (daemon(/*nochdir=*/0, /*noclose=*/0) != 0) ThrowSystemError(errno, "go to the background");
  dup2(file.get(), STDERR_FILENO);
  return starter;
}

// NOLINTNEXTLINE(concurrency-mt-unsafe): there is no other thread.
void UseOneHeap() { mallopt(M_ARENA_MAX, 1); }

void RaiseFileLimit() { RaiseSoftLimit(RLIMIT_NOFILE); }

UniqueFd CatchSignals() {
  // A log reader that goes away must not take the daemon with it.
  std::signal(SIGPIPE, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGHUP, SIGINT, SIGTERM}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_SETMASK, &signals, nullptr);
  return UniqueFd::Checked(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "catch signals");
}

}  // namespace gradbus
