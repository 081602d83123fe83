#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>

namespace gradbus::test {

// Polls `condition`, and returns false if it does not come true within a generous deadline.
[[nodiscard]] bool Eventually(const std::function<bool()>& condition);

// A forked child that runs `body` and exits with whether its expectations held. It is killed when
// this object or the test goes. Fork before connecting, since TSan allows no fork with threads.
class Process {
 public:
  explicit Process(const std::function<void()>& body);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  bool running() const { return !reaped_; }

  bool HasExited() const;
  // Returns the exit code, or minus the signal.
  int Join();
  // These return once the process is dead, or stopped.
  void Kill();
  void Freeze() const;
  void AwaitFrozen() const;
  void Thaw() const;

 private:
  pid_t pid_;
  bool reaped_ = false;
};

// Lets the test and its children wait for each other. Make it before they fork.
class Milestone {
 public:
  Milestone();
  Milestone(const Milestone&) = delete;
  Milestone& operator=(const Milestone&) = delete;
  ~Milestone();

  void Reach() const { ++*arrivals_; }
  // Throws if it is not reached so often in time.
  void Await(int arrivals = 1) const;

 private:
  std::atomic<int>* arrivals_;
};

// For a child that has done its part and waits to be killed.
[[noreturn]] void Linger();

}  // namespace gradbus::test
