#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/allocator.h"
#include "client/connection.h"
#include "client/include/gradbus.h"
#include "client/local_op.h"
#include "client/stager.h"
#include "client/timeline.h"
#include "shm/channel.h"

namespace gradbus::client {

// One rank's membership of a group: the client's end of a channel. Any thread may call it.
class Group {
 public:
  // Announces the rank to the daemon; fence shm::kJoinSequence says when the others are there.
  // Borrows `connection` and `allocator`, which must outlive it.
  Group(Connection& connection, const Allocator& allocator, const shm::Join& join);
  // Leaves.
  ~Group();

  // Returns the operation's fence. Never allocates, and never waits for the daemon.
  uint64_t Submit(const gradbus_op* op);
  void Abort(std::string_view reason);

  bool Wait(uint64_t fence, Milliseconds timeout);
  UniqueFd OpenDescriptor(uint64_t fence);
  // Nothing while the operation is pending.
  std::optional<shm::Result> ResultOf(uint64_t fence);

  // Only the client's watchdog calls these. It calls CheckDaemon() once every `interval`.
  void CheckDaemon(Milliseconds interval);
  void OnDaemonLost(const Error& cause);

 private:
  Group(Connection& connection, const Allocator& allocator, const shm::Join& join,
        const UniqueFd& file);

  void CheckRoom(uint64_t sequence, uint64_t slots);
  // Returns whether any tensor is staged.
  bool WriteDescriptors();
  void CheckFence(uint64_t fence) const;
  uint64_t& RingEnd(uint64_t sequence) { return ring_ends_[sequence % ring_ends_.size()]; }

  Connection& connection_;
  const Allocator& allocator_;
  const uint64_t number_;
  const std::string name_;
  const int rank_;
  const Milliseconds patience_;  // With a silent daemon.
  const shm::Channel channel_;
  Stager stager_;
  Timeline timeline_;

  std::mutex submit_mutex_;
  LocalOp op_;
  uint64_t position_ = 0;            // Of the next free ring slot.
  std::vector<uint64_t> ring_ends_;  // The position after each recent operation.
  std::atomic<uint64_t> submitted_ = shm::kJoinSequence;

  uint64_t last_heartbeat_ = 0;
  Milliseconds silence_{};
};

}  // namespace gradbus::client
