#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <functional>

#include "base/clock.h"
#include "base/unique_fd.h"

namespace gradbus {

// Calls back when descriptors become readable. Only the event loop calls it.
class Poller {
 public:
  // Watches until it is destroyed, which must happen before the descriptor closes: a descriptor
  // that a client shares would otherwise stay in the set. A callback may destroy any watch.
  class Watch {
   public:
    Watch(Poller& poller, int fd, bool edge_triggered, std::function<void()> on_readable);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    friend Poller;

    Poller& poller_;
    const int fd_;
    const uint64_t id_;
    const std::function<void()> on_readable_;
  };

  Poller();

  // Waits until something is readable or `deadline` passes, and returns whether anything was.
  bool Poll(Time deadline);

 private:
  UniqueFd epoll_;
  absl::flat_hash_map<uint64_t, Watch*> watches_;
  uint64_t last_id_ = 0;
};

}  // namespace gradbus
