#include "daemon/engine/cuda/worker_threads.h"

#include <pthread.h>

#include <system_error>
#include <utility>

namespace gradbus::engine::cuda {

void WorkerThreads::Post(const std::string& queue, Task task) {
  std::unique_lock lock(mutex_);
  const bool is_new = !queues_.contains(queue);
  const Queues::iterator entry = queues_.try_emplace(queue).first;
  entry->second.push_back(std::move(task));
  lock.unlock();
  if (!is_new) return;
  threads_.remove_if([](const std::future<void>& thread) {
    return thread.wait_for(Milliseconds(0)) == std::future_status::ready;
  });
  try {
    threads_.push_back(std::async(std::launch::async, [this, entry] {
      pthread_setname_np(pthread_self(), "gradbusd-cuda");
      RunQueue(entry);
    }));
  } catch (const std::system_error&) {
    // The process may start no more threads. Holding up the event loop beats losing the task.
    RunQueue(entry);
  }
}

bool WorkerThreads::RunFollowUps() {
  if (!has_follow_ups_.load(std::memory_order_relaxed)) return false;
  std::unique_lock lock(mutex_);
  has_follow_ups_ = false;
  std::vector<FollowUp> due = std::exchange(follow_ups_, {});
  lock.unlock();
  for (FollowUp& follow_up : due) follow_up();
  return true;
}

void WorkerThreads::RunQueue(Queues::iterator queue) {
  auto& [name, tasks] = *queue;
  std::unique_lock lock(mutex_);
  while (!tasks.empty()) {
    Task task = std::move(tasks.front());
    tasks.pop_front();
    lock.unlock();
    FollowUp follow_up = [&] {
      const CallWatchdog::Call call(watchdog_, name);
      return std::exchange(task, nullptr)();
    }();
    lock.lock();
    if (!follow_up) continue;
    follow_ups_.push_back(std::move(follow_up));
    has_follow_ups_ = true;
    wake_();
  }
  queues_.erase(queue);
}

}  // namespace gradbus::engine::cuda
