#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "client/allocator.h"
#include "client/connection.h"
#include "client/failure_record.h"
#include "client/fence_tracker.h"
#include "client/gpu/device_contexts.h"
#include "client/gpu/graph_capture.h"
#include "client/gpu/overlap_tracker.h"
#include "client/gpu/stream_sync.h"
#include "client/include/gradbus.h"
#include "client/local_op.h"
#include "client/messenger.h"
#include "client/stager.h"
#include "shm/channel.h"

namespace gradbus::client {

// The bit that marks the fence of a message. The bits below it are the message's number.
inline constexpr uint64_t kMessageFence = uint64_t{1} << 43;
// The bits that mark a collective in a CUDA graph. Like a message's, its fence says
// nothing of the others.
inline constexpr uint64_t kCapturedFence = kMessageFence | (uint64_t{1} << 42);

// One rank's membership of one generation of a group: the client's end of a channel. Any thread may
// call it.
class Group {
 public:
  // Sends the join to the daemon; fence shm::kJoinSequence is done once all ranks have joined.
  // Borrows `connection`, `allocator` and `devices`, which must outlive it.
  Group(Connection& connection, Allocator& allocator, DeviceContexts& devices,
        const shm::Join& join);
  // Leaves the group, which fails the unfinished operations.
  ~Group();

  // Returns the rank, the world size and the generation, which is 0 until the join is done.
  RankAssignment assignment() const;
  // Adds to a rejoin what the daemon has left in the channel for it. Throws if the group has gone
  // on without this rank.
  void PrepareRejoin(shm::Join& join) const;
  // Whether this process has joined in the place of a lost rank.
  bool replaces() const {
    return !rejoining_ && assignment().generation != 0 && channel_->header().lineage.reformed != 0;
  }
  // Tells the daemon where the program is. Only one thread at a time may call it.
  void SetLocation(std::string_view location);
  // Adopts the rank that the daemon has assigned. Call this before other threads can see the group.
  void ApplyAssignment();
  // Returns the channel's number in the session of `connection`, or 0 if it belongs to another.
  uint64_t NumberOn(const Connection& connection) const {
    return &connection == &connection_ ? number_ : 0;
  }

  // Returns why the group has failed, if it has. The program then counts as told.
  std::optional<Error> Failure();
  bool closing() const { return channel_->header().failed.load() == shm::kClosing; }
  // Returns the record once the group has failed and no stream has staged results left to copy.
  std::optional<FailureRecord> FinalRecord();

  // Joins the group that replays this one's collectives from CUDA graphs; see GraphCapture.
  using OpenReplayGroup = std::function<std::shared_ptr<Group>(const RankAssignment&)>;
  // Queues an operation and returns its fence. It waits for the daemon only to share new GPU
  // memory, and never allocates for host memory.
  uint64_t Submit(const gradbus_op* op, const OpenReplayGroup& open_replay_group = {});
  // Queues an operation in such a group, without calling CUDA. It first waits for the eager
  // operations of `original` that came before the graph's launch.
  void Replay(const CapturedOp& op, const Group& original);
  const std::shared_ptr<const shm::Channel>& channel() const { return channel_; }
  void Abort(std::string_view reason, ErrorCode code = ErrorCode::kAborted);
  // 0 means the default.
  void SetTimeout(uint64_t timeout_ms);
  // Returns how long the daemon may stay silent.
  Milliseconds daemon_timeout() const { return daemon_timeout_; }

  bool Wait(uint64_t fence, Milliseconds timeout);
  // Waits for every message so far, as gradbus_finish does.
  bool WaitForMessages(Time deadline);
  bool IsMatched(uint64_t fence);
  void StreamWait(uint64_t fence, void* stream, StreamAction action);
  UniqueFd OpenDescriptor(uint64_t fence);
  // Returns the operation's statistics, or nothing while it is pending.
  std::optional<shm::Result> ResultOf(uint64_t fence);
  // Returns the sender of a finished receive from any rank, or else kAnySource.
  int SourceOf(uint64_t fence) const;

  // Returns the fence of the last collective, or that of the join.
  uint64_t last_fence() const { return submitted_.load(std::memory_order_acquire); }
  // Returns whether the program knows that the group has failed, from an error or its own Abort().
  bool failure_reported() const { return failure_reported_; }
  void NoteFailureReported() { failure_reported_ = true; }
  // Returns the error of the first failed operation, unless the program knows of the failure. With
  // `or_unfinished`, an operation that has not finished counts as failed.
  std::optional<Error> UnreportedFailure(bool or_unfinished) const;

  // Puts the host memory that a frozen daemon had begun to write out of its reach, in case it
  // resumes. It does nothing unless the daemon was given up for frozen in such an operation.
  void WithdrawBuffers();
  // Throws kDaemonLost while such a daemon may yet write GPU memory, which cannot be withdrawn.
  void CheckGpuMemoryIsSafe();

  // The session's watchdog calls these, one at a time. CheckDaemon() runs once every `interval`,
  // and fails the group if the daemon's heartbeat or a staging stream has stopped.
  void CheckDaemon(Milliseconds interval);
  void OnDaemonLost(const Error& cause);

 private:
  enum class Memory : uint8_t { kOnHost, kOnGpu, kNoElements };
  enum class Staging : uint8_t { kNone, kSome, kAll };
  struct RecentOp {
    uint64_t ring_end = 0;            // The ring position after its descriptors.
    Memory memory = Memory::kOnHost;  // A barrier counts as on the host.
    uint32_t writes = 0;              // What it writes, as flags of Error::touched().
  };

  // Runs `body`, and adds this rank and group to any error that it throws.
  template <class Body>
  auto AsThisRank(Body body);
  // Runs `body`, which asks about `sequence`, and adds to a failure what may have been written.
  template <class Body>
  auto WithFailureDetails(uint64_t sequence, Body body);
  FailureRecord RecordOf(const Error& failure);
  // Returns the operations that the daemon was running when it was given up for frozen.
  Range FrozenOperations();
  // Calls WithdrawBuffers(). If memory is short, a rejoin tries again and reports it.
  void TryToWithdrawBuffers();
  uint64_t SubmitMessage(const gradbus_op* op);
  // Checks a message's fence, and calls `body` with the messenger and the message's number.
  template <class Body>
  auto WithMessage(uint64_t fence, Body body);
  // Returns the GPU that the memory of the operation just read lies on.
  int FindDevice() const;
  void CheckQueueSpace(uint64_t sequence, uint64_t slots);
  // Writes the operation's own descriptor.
  void DescribeOp(bool offers_exchange, uint16_t overlaps = 0);
  bool MayOfferExchange(const Steps& steps) const;
  void SubmitOnHost(uint64_t sequence);
  // Writes the tensors' descriptors, and returns how much of their memory is staged.
  Staging DescribeHostTensors(uint64_t sequence);
  void SubmitOnGpu(uint64_t sequence, int ordinal);
  uint64_t Capture(const gpu::Context& context, const OpenReplayGroup& open_replay_group);
  // Has the graphs that are launched from now on follow the operations submitted so far.
  void PrecedeReplays();
  // Waits until the daemon has completed that operation, and throws if it never will.
  void AwaitCompletion(uint64_t sequence) const;
  // Checks the fence of a captured operation.
  GraphCapture& GraphsOf(uint64_t fence) const;
  [[noreturn]] void ThrowCaptured() const;
  // Tells the daemon that a thread needs that operation's result.
  void NoteAwaited(uint64_t sequence) const;
  void Record(uint64_t sequence, Memory memory);
  void Publish();
  [[noreturn]] void ThrowBadFence(uint64_t fence) const;
  void CheckFence(uint64_t fence) const;
  RecentOp& Recent(uint64_t sequence) { return recent_[sequence % recent_.size()]; }

  Connection& connection_;
  Allocator& allocator_;
  DeviceContexts& devices_;
  const uint64_t number_;
  const std::string name_;
  std::atomic<int> rank_;  // The watchdog may read it while ApplyAssignment() runs.
  const int requested_world_size_;
  const bool rejoining_;
  std::atomic<Milliseconds> daemon_timeout_;  // How long the daemon may stay silent.
  std::atomic<Milliseconds> op_timeout_;
  UniqueFd file_;  // The channel's memfd, until the daemon has it.
  // The channel is shared, because streams may use it after the group has gone.
  const std::shared_ptr<const shm::Channel> channel_;
  Stager stager_;
  FenceTracker fences_;

  std::mutex submit_mutex_;
  LocalOp op_;
  uint64_t position_ = 0;  // The next free ring slot.
  std::vector<RecentOp> recent_;
  std::unique_ptr<StreamSync> streams_;  // Created by the first operation on a GPU.
  OverlapTracker overlaps_;
  std::atomic<uint64_t> submitted_ = shm::kJoinSequence;
  // The allocations that operations stage, which the program may free before they have finished.
  std::deque<std::pair<uint64_t, std::shared_ptr<const HostBuffer>>> staged_allocations_;

  std::unique_ptr<Messenger> messenger_owner_;  // Created by the first message.
  std::atomic<Messenger*> messenger_ = nullptr;
  std::unique_ptr<GraphCapture> graphs_owner_;  // Created by the first capture.
  std::atomic<GraphCapture*> graphs_ = nullptr;

  std::atomic<bool> failure_reported_ = false;
  std::atomic<bool> buffers_withdrawn_ = false;

  uint64_t last_heartbeat_ = 0;
  Milliseconds silence_{};
  uint64_t last_finished_ = 0;
  Milliseconds copying_back_{};
};

}  // namespace gradbus::client
