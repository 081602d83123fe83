#pragma once

#include <sys/eventfd.h>

#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/unique_fd.h"

namespace gradbus {

// How other threads reach the event loop, which alone may touch the sessions and the queue.
class Mailbox {
 public:
  // For the loop to watch, edge-triggered.
  int fd() const { return event_.get(); }

  void Wake() const { eventfd_write(fd(), 1); }

  // Has the loop run `task`, unless it ends first.
  void Post(std::function<void()> task) {
    {
      const std::scoped_lock lock(mutex_);
      if (closed_) return;
      tasks_.push_back(std::move(task));
    }
    Wake();
  }

  // Runs `task` on the loop and waits for it. Returns false if the loop has ended first.
  bool Call(const std::function<void()>& task) {
    auto promise = std::make_shared<std::promise<void>>();
    // Ready once the promise is destroyed.
    const std::future<void> over = promise->get_future();
    bool ran = false;
    Post([&, promise = std::move(promise)] {
      task();
      ran = true;
    });
    over.wait();
    return ran;
  }

  // The loop calls these.
  void RunTasks() {
    for (const auto& task : Take(/*close=*/false)) task();
  }
  void Close() { Take(/*close=*/true); }

 private:
  std::vector<std::function<void()>> Take(bool close) {
    const std::scoped_lock lock(mutex_);
    closed_ = close;
    return std::exchange(tasks_, {});
  }

  const UniqueFd event_ =
      UniqueFd::Checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd");
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  bool closed_ = false;
};

}  // namespace gradbus
