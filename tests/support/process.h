#pragma once

#include <sys/types.h>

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

// For a child that has done its part and waits to be killed.
[[noreturn]] void Linger();

}  // namespace gradbus::test
