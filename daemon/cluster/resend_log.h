#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <ranges>
#include <string>
#include <utility>

namespace gradbus::cluster {

// The latest messages that one side of a session has sent, in case a relay was lost with them.
class ResendLog {
 public:
  // Several sessions may have been sent the same one.
  using Message = std::shared_ptr<const std::string>;

  explicit ResendLog(size_t capacity) : capacity_(capacity) {}

  void Add(Message message) {
    ++sent_;
    latest_.push_back(std::move(message));
    if (latest_.size() > capacity_) latest_.pop_front();
  }

  // Whether it still has all that follow the first `received`.
  bool Covers(uint64_t received) const {
    return received <= sent_ && sent_ - received <= latest_.size();
  }
  // Returns those, which it must have.
  auto After(uint64_t received) const {
    return latest_ | std::views::drop(latest_.size() - (sent_ - received));
  }

 private:
  size_t capacity_;
  uint64_t sent_ = 0;
  std::deque<Message> latest_;
};

}  // namespace gradbus::cluster
