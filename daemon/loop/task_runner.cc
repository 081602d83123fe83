#include "daemon/loop/task_runner.h"

#include <pthread.h>

#include <system_error>
#include <utility>

namespace gradbus {

void TaskRunner::Post(const std::string& sequence, Task task) {
  ++unfinished_;
  std::unique_lock lock(mutex_);
  const bool is_new = !sequences_.contains(sequence);
  const Sequences::iterator entry = sequences_.try_emplace(sequence).first;
  entry->second.push_back(std::move(task));
  lock.unlock();
  if (!is_new) return;
  threads_.remove_if([](const std::future<void>& thread) {
    return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  try {
    threads_.push_back(std::async(std::launch::async, [this, entry] {
      pthread_setname_np(pthread_self(), thread_name_);
      Run(entry);
    }));
  } catch (const std::system_error&) {
    // The process may start no more threads. Holding up the event loop beats losing the task.
    Run(entry);
  }
}

void TaskRunner::Run(Sequences::iterator sequence) {
  std::deque<Task>& tasks = sequence->second;
  std::unique_lock lock(mutex_);
  while (!tasks.empty()) {
    Task task = std::move(tasks.front());
    tasks.pop_front();
    lock.unlock();
    if (FollowUp follow_up = std::exchange(task, nullptr)()) loop_.Post(std::move(follow_up));
    --unfinished_;
    lock.lock();
  }
  sequences_.erase(sequence);
}

}  // namespace gradbus
