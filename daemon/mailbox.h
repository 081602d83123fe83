#pragma once

#include <sys/eventfd.h>

#include <functional>
#include <future>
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

  // Runs `task` on the loop and waits for it. Returns false if the loop has ended.
  bool Call(std::function<void()> task) {
    std::future<bool> ran;
    {
      const std::scoped_lock lock(mutex_);
      if (closed_) return false;
      ran = letters_.emplace_back(std::move(task), std::promise<bool>()).ran.get_future();
    }
    Wake();
    return ran.get();
  }

  // The loop calls these.
  void RunTasks() {
    for (Letter& letter : Take(/*close=*/false)) {
      letter.task();
      letter.ran.set_value(true);
    }
  }
  void Close() {
    for (Letter& letter : Take(/*close=*/true)) letter.ran.set_value(false);
  }

 private:
  struct Letter {
    std::function<void()> task;
    std::promise<bool> ran;
  };

  std::vector<Letter> Take(bool close) {
    const std::scoped_lock lock(mutex_);
    closed_ = close;
    return std::exchange(letters_, {});
  }

  const UniqueFd event_ =
      UniqueFd::Checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd");
  std::mutex mutex_;
  std::vector<Letter> letters_;
  bool closed_ = false;
};

}  // namespace gradbus
