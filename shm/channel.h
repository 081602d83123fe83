// The layout of a channel: the segment that one rank of one group shares with the daemon.
// This header is the specification. A change to it needs a new kProtocol.
//
//   +---------------+  0
//   | ChannelHeader |      counters, signals and the failure record
//   +---------------+  4096
//   | ring          |      ring_slots x 64 bytes. An operation is one OpDescriptor, followed by
//   |               |      one TensorDescriptor for each tensor and then, if it accumulates, by one
//   |               |      AccumulatorDescriptor for each
//   +---------------+
//   | results       |      max_ops x 64 bytes; operation n reports in slot n % max_ops
//   +---------------+
//   | staging       |      the slots that ordinary memory passes through (see base/steps.h)
//   +---------------+
//
// The client creates the segment, zeroed, and touches each page before the daemon does, which would
// otherwise pay for it. Counters only grow, and each has one writer. Operations are numbered from
// 1, which is the join itself, and finish in order, so `completed` is the fence of them all. The
// client reuses an operation's ring slots only once it has completed; the ring therefore needs no
// read index, and doubles as the group's queue.
//
// For operations on a GPU, the client registers the header and the ring with CUDA. Its streams
// write `ready` in the operation's descriptor, and wait on `gate`.
//
// The daemon trusts none of it. It keeps its own copy of every counter that it writes, and copies
// a descriptor out before checking it. A client that dies mid-write has not published that slot.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/join_request.h"
#include "base/operation.h"
#include "base/ranks.h"
#include "base/steps.h"
#include "shm/segment.h"
#include "shm/signal.h"
#include "shm/wire_error.h"

namespace gradbus::shm {

inline constexpr size_t kCacheLine = 64;
inline constexpr size_t kHeaderBytes = 4096;
inline constexpr uint64_t kJoinSequence = 1;
// The bit that opens the gate for good. It is not the top bit, because streams compare cyclically.
inline constexpr uint64_t kGateOpen = uint64_t{1} << 62;

// The sizes of a channel's regions. The daemon announces them in its HelloReply.
struct ChannelGeometry {
  uint32_t ring_slots = 0;  // A power of two.
  uint32_t max_ops = 0;     // Unfinished operations; a power of two.
  StagingGeometry staging;
};

// The values of ChannelHeader::failed.
inline constexpr uint32_t kFailed = 1;
inline constexpr uint32_t kClosing = 2;  // A rank has left between two operations.

// Says whether an operation runs in the exchange, or is staged after all.
inline uint64_t Verdict(uint64_t sequence, bool exchanges) {
  return (2 * sequence) + (exchanges ? 1 : 0);
}

// Addresses as format_as() writes them. Those that are not used are empty.
using Standbys = std::array<Text<64>, kMaxStandbys>;

struct ChannelHeader {
  // Written by the client.
  alignas(kCacheLine) std::atomic<uint64_t> published;  // Ring slots filled.
  std::atomic<uint64_t> steps_staged;  // Steps whose slot holds their input and no older result.
  std::atomic<int32_t> cpu;            // A hint: the CPU of the last submission.
  // A robust futex, held by a thread of the client's. The kernel marks it as soon as that dies.
  std::atomic<uint32_t> liveness;
  std::atomic<uint64_t> submitted;  // The last operation on the ring. Only for metrics.
  // The threads that wait for a staged operation, and would act on its verdict. One that stops
  // waiting decrements this and then reads `verdict`; the daemon writes that and then reads this.
  std::atomic<uint32_t> waiters;

  // Written by the daemon, except that the client may notify the signals too.
  alignas(kCacheLine) std::atomic<uint64_t> completed;  // The last operation that succeeded.
  std::atomic<uint64_t> steps_finished;                 // Staged steps whose result is ready.
  std::atomic<uint64_t> heartbeat;                      // Grows whenever the doorbell rings.
  Signal fence_signal;                                  // Notified on completion and on failure.
  Signal step_signal;                                   // Also notified on each finished step.
  std::atomic<uint32_t> failed;  // Set once, after `failure` and after the last completion.
  // A hint to spin: this operation waits for no other rank, and the daemon runs on another core.
  std::atomic<uint64_t> imminent;
  Signal idle_signal;  // For the client's idle thread: a failure, or a verdict with no waiter.

  // The daemon sets this, looks at the client's counters once more, and stops polling. The client
  // advances a counter, then rings the doorbell if this is set. Both sides use sequentially
  // consistent accesses, so at least one of them sees the other's write.
  alignas(kCacheLine) std::atomic<uint32_t> daemon_asleep;

  alignas(kCacheLine) WireError failure;

  // The gate is the word that GPU streams wait on. The daemon adds 1 after each completion. After a
  // failure the client sets kGateOpen, unless it ends its process instead (see
  // client/gpu/stream_gate.h). The two commute, so the gate never closes again. In a group that
  // replays CUDA graphs, the client also subtracts 1 for each operation; see graph_capture.h.
  alignas(kCacheLine) std::atomic<uint64_t> gate;

  // Written by a stream of the client's, for the client: the last operation that was staged on a
  // GPU and has been copied back.
  alignas(kCacheLine) std::atomic<uint64_t> copied_back;

  // The latest operation that a thread of the client's has waited for, and that at whose wait a
  // stream has arrived. The daemon then holds back no kernel up to that one. Several streams may
  // write the second in any order, which at worst leaves a kernel to its batch.
  std::atomic<uint64_t> thread_awaits;
  std::atomic<uint64_t> stream_awaits;
  // Written by a stream of the client's, for the client, in a group that replays CUDA graphs: the
  // operation of the original group that the next replay must follow.
  std::atomic<uint64_t> replays_follow;

  // The daemon sets `started` to an operation's number, reads `revoked`, and only then writes that
  // operation's buffers. Earlier ones may be unfinished. A client that gives up on the daemon sets
  // `revoked`, then reads `started`. Both are sequentially consistent, so no later operation is
  // ever written, even by a daemon that was frozen and thaws.
  alignas(kCacheLine) std::atomic<uint64_t> started;
  std::atomic<uint32_t> revoked;

  // Written by the daemon before it completes the join.
  RankAssignment assignment;
  uint32_t on_one_node;

  // An operation whose ranks all offer to may run in their exchange; see shm/exchange.h. The daemon
  // answers each offer, once all ranks have submitted the operation, with its Verdict().
  alignas(kCacheLine) std::atomic<uint64_t> verdict;

  // Written by the client: how many phases it has run in its exchange, and the last operation that
  // it has finished there, which publishes its share of that operation's statistics.
  alignas(kCacheLine) std::atomic<uint64_t> exchange_progress;
  std::atomic<uint64_t> exchanged;
  OpStats exchange_stats;

  // Written by the daemon, for the rank's next rejoin, which may go to another daemon. `lineage` is
  // complete before the join is. `evicted_by` is a generation that has formed without this rank.
  alignas(kCacheLine) Lineage lineage;
  std::atomic<uint32_t> evicted_by;
  Standbys standbys;

  // Written by the client, for `gradbus why`: where its program is. That holds while `located_at`
  // equals `submitted`. `location_version` is odd while the client writes them.
  alignas(kCacheLine) std::atomic<uint32_t> location_version;
  std::atomic<uint64_t> located_at;
  std::array<std::atomic<char>, 496> location;
};
static_assert(offsetof(ChannelHeader, submitted) == 24);
static_assert(offsetof(ChannelHeader, completed) == 64);
static_assert(offsetof(ChannelHeader, failed) == 104);
static_assert(offsetof(ChannelHeader, imminent) == 112);
static_assert(offsetof(ChannelHeader, daemon_asleep) == 128);
static_assert(offsetof(ChannelHeader, failure) == 192);
static_assert(offsetof(ChannelHeader, gate) == 2240);
static_assert(offsetof(ChannelHeader, started) == 2368 &&
              offsetof(ChannelHeader, assignment) == 2380);
static_assert(sizeof(ChannelHeader) <= kHeaderBytes);
static_assert(std::atomic<uint64_t>::is_always_lock_free);

enum class SlotTag : uint32_t { kOp = 1, kTensor = 2, kAccumulator = 3 };

struct OpDescriptor {
  SlotTag tag = SlotTag::kOp;
  uint32_t tensor_count = 0;
  OpSpec spec;
  uint64_t timeout_ms = 0;  // 0 means the group's timeout.
  // On a GPU, the client's stream writes the operation's number here once the inputs are ready.
  // Operations may come from different streams, so one counter would not do.
  uint64_t ready = 0;
  uint16_t offers_exchange = 0;  // If it is not 0, the client stages nothing before the verdict.
  uint16_t overlaps = 0;         // As in Request.
  uint32_t capture = 0;          // As in TensorShape.
};
static_assert(offsetof(OpDescriptor, timeout_ms) == 40 && offsetof(OpDescriptor, ready) == 48);

// The buffer number of memory that the daemon cannot reach, and the client stages.
inline constexpr uint64_t kStagedBuffer = 0;
// The buffer number of a tensor that overruns its GPU allocation. The offset is the bytes that fit.
inline constexpr uint64_t kOverrunBuffer = UINT64_MAX;

struct BufferRef {
  uint64_t buffer = kStagedBuffer;
  uint64_t offset = 0;  // In bytes.
};

struct TensorDescriptor {
  static TensorDescriptor Of(const TensorShape& shape) {
    return {SlotTag::kTensor, shape.first_rank, shape.count, shape.chunk, {}, {},
            shape.shard_size, shape.source};
  }

  SlotTag tag = SlotTag::kTensor;
  uint32_t first_rank = 0;
  uint64_t count = 0;
  uint64_t chunk = 0;
  BufferRef input;  // Ignored if the rank hands in no element of this tensor; output likewise.
  BufferRef output;
  uint32_t shard_size = 0;
  uint32_t source = 0;
};

struct AccumulatorDescriptor {
  SlotTag tag = SlotTag::kAccumulator;
  uint32_t unused = 0;
  BufferRef memory;
  std::array<uint64_t, 5> reserved{};
};

// Returns how many ring slots an operation with that many tensors takes.
inline uint64_t SlotsOf(const OpSpec& spec, uint64_t tensors) {
  return 1 + (spec.schedule.accumulates ? 2 * tensors : tensors);
}

struct alignas(kCacheLine) Result : OpResult {};

static_assert(sizeof(OpDescriptor) == kCacheLine && sizeof(TensorDescriptor) == kCacheLine &&
              sizeof(AccumulatorDescriptor) == kCacheLine && sizeof(Result) == kCacheLine);

// One process's mapping of a channel, with accessors for the regions drawn above.
class Channel {
 public:
  static size_t Bytes(const ChannelGeometry& geometry);

  // Throws unless `file` is a sealed memfd of the right size.
  Channel(int file, const ChannelGeometry& geometry);

  const ChannelGeometry& geometry() const { return geometry_; }
  ChannelHeader& header() const { return *reinterpret_cast<ChannelHeader*>(segment_.data()); }
  std::byte* staging() const { return staging_; }
  Result& result(uint64_t sequence) const { return results_[sequence & (geometry_.max_ops - 1)]; }

  // Returns the part that GPU streams use: the header and the ring.
  std::span<std::byte> stream_area() const {
    return {segment_.data(), reinterpret_cast<std::byte*>(results_)};
  }
  // Returns the `ready` word of the operation whose descriptor is at `position`.
  uint64_t& ready(uint64_t position) const {
    return reinterpret_cast<OpDescriptor*>(Slot(position))->ready;
  }

  template <class Descriptor>
  void WriteSlot(uint64_t position, const Descriptor& descriptor) const {
    std::memcpy(Slot(position), &descriptor, kCacheLine);
  }

  // The client can rewrite a slot at any moment, so this returns a copy, still unchecked.
  template <class Descriptor>
  Descriptor ReadSlot(uint64_t position) const {
    Descriptor copy;
    std::memcpy(&copy, Slot(position), kCacheLine);
    // Forbids the compiler to drop the copy and read the slot again after the checks.
    asm volatile("" : "+m"(copy));
    return copy;
  }

 private:
  std::byte* Slot(uint64_t position) const {
    return segment_.data() + kHeaderBytes + ((position & (geometry_.ring_slots - 1)) * kCacheLine);
  }

  ChannelGeometry geometry_;
  Segment segment_;
  Result* results_;
  std::byte* staging_;
};

}  // namespace gradbus::shm
