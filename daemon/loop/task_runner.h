#pragma once

#include <atomic>
#include <deque>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <string>

#include "daemon/loop/task_queue.h"

namespace gradbus {

// Runs tasks that may block on other threads, since they would hold up every job on the event loop.
//
// Each task belongs to a named sequence, whose tasks run in order. A sequence has a thread to
// itself for as long as it has tasks, so one that is stuck delays no other. Only the event loop
// calls the runner. Its destructor waits for all tasks.
class TaskRunner {
 public:
  using FollowUp = TaskQueue::Task;
  // A task must not throw. It returns what the event loop should do next, or null.
  using Task = absl::AnyInvocable<FollowUp()>;

  // Borrows both. `thread_name` has at most 15 characters.
  TaskRunner(TaskQueue& loop, const char* thread_name) : loop_(loop), thread_name_(thread_name) {}

  void Post(const std::string& sequence, Task task);
  size_t unfinished() const { return unfinished_; }

 private:
  using Sequences = std::map<std::string, std::deque<Task>>;

  void Run(Sequences::iterator sequence);

  TaskQueue& loop_;
  const char* const thread_name_;
  std::atomic<size_t> unfinished_ = 0;
  std::mutex mutex_;
  Sequences sequences_;  // Those that have a thread.
  std::list<std::future<void>> threads_;
};

}  // namespace gradbus
