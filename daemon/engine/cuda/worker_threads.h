#pragma once

#include <absl/functional/any_invocable.h>

#include <atomic>
#include <deque>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "daemon/engine/cuda/call_watchdog.h"

namespace gradbus::engine::cuda {

// Threads for the calls into CUDA and NCCL that take milliseconds or seconds, which would hold up
// every job if the event loop made them.
//
// The tasks of one queue run in order. Each queue has a thread to itself for as long as it has
// tasks, since many such calls wait until a GPU is idle, and only an abort in another queue may
// make it so. Only the event loop calls it.
class WorkerThreads {
 public:
  using FollowUp = absl::AnyInvocable<void()>;
  // Must not throw. Returns what the event loop does next, or null.
  using Task = absl::AnyInvocable<FollowUp()>;

  // Borrows `watchdog`. The threads call `wake` when there is a follow-up.
  WorkerThreads(CallWatchdog& watchdog, std::function<void()> wake)
      : watchdog_(watchdog), wake_(std::move(wake)) {}

  // A queue is named after what its tasks do, which the log says if one gets stuck.
  void Post(const std::string& queue, Task task);
  // Returns whether there were any.
  bool RunFollowUps();

 private:
  using Queues = std::map<std::string, std::deque<Task>>;

  void RunQueue(Queues::iterator queue);

  CallWatchdog& watchdog_;
  const std::function<void()> wake_;
  std::mutex mutex_;
  Queues queues_;  // Those that have a thread.
  std::vector<FollowUp> follow_ups_;
  std::atomic<bool> has_follow_ups_ = false;  // So that polling takes no lock.
  // Destroying these waits for the tasks that are left, whose follow-ups are then dropped.
  std::list<std::future<void>> threads_;
};

}  // namespace gradbus::engine::cuda
