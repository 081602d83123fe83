#pragma once

#include <absl/functional/any_invocable.h>
#include <sys/eventfd.h>

#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/unique_fd.h"

namespace gradbus {

// Runs tasks from other threads on the event loop, which alone may touch the sessions and the
// queue. The event loop's thread creates it.
class TaskQueue {
 public:
  using Task = absl::AnyInvocable<void()>;

  // Becomes readable when there are tasks. Watch it edge-triggered.
  int fd() const { return event_.get(); }

  void Wake() const { eventfd_write(fd(), 1); }

  // Has the loop run `task`. The task is dropped if the loop ends first.
  void Post(Task task) {
    {
      const std::scoped_lock lock(mutex_);
      if (closed_) return;
      tasks_.push_back(std::move(task));
    }
    Wake();
  }

  // Runs `task` on the loop and waits for it. Returns false if the loop has ended first.
  bool Call(const std::function<void()>& task) {
    if (std::this_thread::get_id() == loop_thread_) {
      task();
      return true;
    }
    std::promise<void> promise;
    // It becomes ready when the promise is destroyed, whether the task has run or was dropped.
    const std::future<void> over = promise.get_future();
    bool ran = false;
    Post([&, promise = std::move(promise)] {
      task();
      ran = true;
    });
    over.wait();
    return ran;
  }

  // Only the event loop calls these.
  void RunTasks() {
    for (Task& task : Take(/*close=*/false)) task();
  }
  void Close() { Take(/*close=*/true); }

 private:
  std::vector<Task> Take(bool close) {
    const std::scoped_lock lock(mutex_);
    closed_ = close;
    return std::exchange(tasks_, {});
  }

  const UniqueFd event_ =
      UniqueFd::Checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd");
  const std::thread::id loop_thread_ = std::this_thread::get_id();
  std::mutex mutex_;
  std::vector<Task> tasks_;
  bool closed_ = false;
};

}  // namespace gradbus
