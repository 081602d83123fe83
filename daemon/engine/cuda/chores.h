#pragma once

#include <absl/functional/any_invocable.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace gradbus::engine::cuda {

// A thread for the calls into CUDA and NCCL that take milliseconds or seconds, which would hold up
// every job if the event loop made them. Chores run in order. Only the event loop calls it.
class Chores {
 public:
  using FollowUp = absl::AnyInvocable<void()>;
  // Must not throw. Returns what the event loop does next, or null.
  using Chore = absl::AnyInvocable<FollowUp()>;

  // The thread calls `wake` when there is a follow-up.
  explicit Chores(std::function<void()> wake);
  // Does the chores that are left, and drops their follow-ups.
  ~Chores();

  void Post(Chore chore);
  // Returns whether there were any.
  bool RunFollowUps();

 private:
  void RunThread();

  const std::function<void()> wake_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Chore> chores_;
  std::vector<FollowUp> follow_ups_;
  std::atomic<bool> has_follow_ups_ = false;  // So that polling takes no lock.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace gradbus::engine::cuda
