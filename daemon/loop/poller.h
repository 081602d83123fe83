#pragma once

#include <cstdint>
#include <functional>
#include <unordered_map>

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

    // Says whether to call back while the descriptor is writable too.
    void AwaitWritable(bool await);

   private:
    friend Poller;

    Poller& poller_;
    const int fd_;
    const uint64_t id_;
    uint32_t events_;
    const std::function<void()> on_readable_;
  };

  // One Poll() calls back at most `batch` times, which is 64 at most. The others' turns come next.
  explicit Poller(int batch);

  // Readable while Poll() would call back.
  int fd() const { return epoll_.get(); }
  // Whether the other end has closed the socket that is being called back for.
  bool hung_up() const { return hung_up_; }

  // Waits until something is readable or `deadline` passes, and returns whether anything was.
  bool Poll(Time deadline);

 private:
  const int batch_;
  UniqueFd epoll_;
  bool hung_up_ = false;
  std::unordered_map<uint64_t, Watch*> watches_;
  uint64_t last_id_ = 0;
};

}  // namespace gradbus
