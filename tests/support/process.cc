#include "tests/support/process.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <thread>

namespace gradbus::test {

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(120);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

Process::Process(const std::function<void()>& body) : pid_((std::fflush(nullptr), fork())) {
  if (pid_ < 0) throw std::runtime_error("cannot fork");
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "a child threw: " << error.what();
  }
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

Process::~Process() {
  if (running()) Kill();
}

bool Process::HasExited() const {
  siginfo_t info{};
  return waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

int Process::Join() {
  int status = 0;
  reaped_ = Eventually([&] { return waitpid(pid_, &status, WNOHANG) == pid_; });
  if (!reaped_) throw std::runtime_error("a child did not exit");
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

void Process::Kill() {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  reaped_ = true;
}

void Process::Freeze() const {
  kill(pid_, SIGSTOP);
  AwaitFrozen();
}

void Process::AwaitFrozen() const {
  int status = 0;
  ASSERT_TRUE(Eventually([&] { return waitpid(pid_, &status, WNOHANG | WUNTRACED) == pid_; }));
  ASSERT_TRUE(WIFSTOPPED(status));
}

void Process::Thaw() const { kill(pid_, SIGCONT); }

Milestone::Milestone()
    : arrivals_(
          static_cast<std::atomic<int>*>(mmap(nullptr, sizeof(*arrivals_), PROT_READ | PROT_WRITE,
                                              MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {}

Milestone::~Milestone() { munmap(arrivals_, sizeof(*arrivals_)); }

void Milestone::Await(int arrivals) const {
  if (!Eventually([&] { return *arrivals_ >= arrivals; })) {
    throw std::runtime_error("a milestone was never reached");
  }
}

void Linger() {
  for (;;) pause();
}

}  // namespace gradbus::test
