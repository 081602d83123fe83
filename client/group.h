#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/allocator.h"
#include "client/connection.h"
#include "client/failure_record.h"
#include "client/fence_tracker.h"
#include "client/gpu/device_contexts.h"
#include "client/gpu/stream_sync.h"
#include "client/include/gradbus.h"
#include "client/local_op.h"
#include "client/stager.h"
#include "shm/channel.h"

namespace gradbus::client {

// One rank's membership of one generation of a group: the client's end of a channel. Any thread may
// call it.
class Group {
 public:
  // Announces the rank to the daemon; fence shm::kJoinSequence says when the others are there.
  // Borrows `connection`, `allocator` and `gpus`, which must outlive it.
  Group(Connection& connection, const Allocator& allocator, DeviceContexts& devices,
        const shm::Join& join);
  // Leaves, which fails the unfinished operations.
  ~Group();

  // Its generation is 0 until the join is done.
  RankAssignment assignment() const;
  // Adopts the rank that the daemon gave it. Call this before anyone else can reach the group.
  void ApplyAssignment();
  // What the daemon of `connection` knows it by, or 0.
  uint64_t NumberOn(const Connection& connection) const {
    return &connection == &connection_ ? number_ : 0;
  }

  std::optional<Error> Failure();
  bool closing() const { return channel_->header().failed.load() == shm::kClosing; }
  // Nothing until it has failed, and no stream has staged results left to copy.
  std::optional<FailureRecord> FinalRecord();

  // Returns the operation's fence. It waits for the daemon only to share new GPU memory, and never
  // allocates for host memory.
  uint64_t Submit(const gradbus_op* op);
  void Abort(std::string_view reason);

  bool Wait(uint64_t fence, Milliseconds timeout);
  void StreamWait(uint64_t fence, void* stream);
  UniqueFd OpenDescriptor(uint64_t fence);
  // Nothing while the operation is pending.
  std::optional<shm::Result> ResultOf(uint64_t fence);

  // Only the session calls these, one at a time. It calls CheckDaemon() once every `interval`.
  void CheckDaemon(Milliseconds interval);
  void OnDaemonLost(const Error& cause);

 private:
  enum class Memory : uint8_t { kOnHost, kOnGpu, kNoElements };
  struct RecentOp {
    uint64_t ring_end = 0;            // The position after it.
    Memory memory = Memory::kOnHost;  // A barrier counts as on the host.
    uint32_t writes = 0;              // In the flags of Error::touched().
  };

  // Runs `body`, and has any error of it name this rank.
  template <class Body>
  auto AsThisRank(Body body);
  // Runs `body`, which asks the timeline about `sequence`, and has a failure say what it touched.
  template <class Body>
  auto WithFailureDetails(uint64_t sequence, Body body);
  FailureRecord RecordOf(const Error& failure);
  void CheckQueueSpace(uint64_t sequence, uint64_t slots);
  // Writes the operation's own descriptor, and returns the GPU that its memory lies on.
  int BeginDescribing(uint64_t sequence);
  void SubmitOnHost(uint64_t sequence);
  // Returns whether any tensor is staged.
  bool DescribeHostTensors();
  void SubmitOnGpu(uint64_t sequence, int ordinal);
  void Record(uint64_t sequence, Memory memory);
  void Publish();
  void CheckFence(uint64_t fence) const;
  RecentOp& Recent(uint64_t sequence) { return recent_[sequence % recent_.size()]; }

  Connection& connection_;
  const Allocator& allocator_;
  DeviceContexts& devices_;
  const uint64_t number_;
  const std::string name_;
  std::atomic<int> rank_;  // The watchdog may read it while ApplyAssignment() runs.
  const int requested_world_size_;
  const Milliseconds daemon_timeout_;  // With a silent daemon.
  const Milliseconds op_timeout_;
  UniqueFd file_;  // The channel's memfd, until the daemon has it.
  // Streams may use it after the group has gone.
  const std::shared_ptr<const shm::Channel> channel_;
  Stager stager_;
  FenceTracker fences_;

  std::mutex submit_mutex_;
  LocalOp op_;
  uint64_t position_ = 0;  // Of the next free ring slot.
  std::vector<RecentOp> recent_;
  std::unique_ptr<StreamSync> streams_;  // From the first operation on a GPU.
  std::atomic<uint64_t> submitted_ = shm::kJoinSequence;

  uint64_t last_heartbeat_ = 0;
  Milliseconds silence_{};
  uint64_t last_finished_ = 0;
  Milliseconds copying_back_{};
};

}  // namespace gradbus::client
