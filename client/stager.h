// Stages host memory that the daemon cannot reach, by copying it through the channel's slots.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>

#include "base/operation.h"
#include "base/steps.h"
#include "client/connection.h"
#include "client/exchange.h"
#include "client/lazy_ring.h"
#include "shm/channel.h"

namespace gradbus::client {

// A tensor's staged memory. A pointer is null if the daemon reaches that memory directly.
struct StagedTensor {
  TensorShape shape;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::byte* accumulator = nullptr;
};

struct StagedOp {
  uint64_t sequence = 0;
  OpSpec spec;
  Steps steps;
  uint64_t first_tensor = 0;  // The ring position of its first tensor.
  uint32_t tensor_count = 0;
  bool small = false;    // A caller that may not block copies it all the same.
  bool offered = false;  // It waits for the daemon to say whether it runs in the exchange.
};

// Moves ordinary memory through a channel's staging slots, a step at a time, so that copying in,
// reducing and copying out overlap. It finishes one operation before it reads the next one's
// input, which may be the same memory. An operation that the daemon leaves to the ranks goes
// through their exchange instead.
//
// It has no thread of its own; any thread may call Advance(). It never allocates.
class Stager {
 public:
  static constexpr uint64_t kNone = UINT64_MAX;

  // Borrows `channel` and `connection`, which must outlive it.
  Stager(const shm::Channel& channel, const Connection& connection, int rank);

  // Changes the rank after a rejoin. Call it only before the first Push().
  void SetRank(int rank) { rank_ = rank; }

  // Maps the group's exchange, if the process has room for it. Call it before the first Push().
  void OpenExchange(int file, int world_size);
  bool has_exchange() const { return exchange_.has_value(); }

  // The submitter fills the entries of its ring positions, then pushes the operation.
  StagedTensor& tensor(uint64_t position) { return tensors_[position]; }
  void Push(const StagedOp& op);

  // Returns the first operation whose results are not all back in the caller's memory, or kNone.
  uint64_t oldest() const { return oldest_.load(std::memory_order_acquire); }

  // Copies one step in or out, and returns whether there was one to copy.
  bool Advance(bool only_small = false);
  // Copies every step that is ready of operation `sequence`, if that is the oldest and is small.
  void CatchUp(uint64_t sequence) {
    while (oldest() == sequence && Advance(/*only_small=*/true)) {
    }
  }
  // Returns the signal that says when Advance() may have more to do. The exchange's knows nothing
  // of failures, so a thread must not sleep on it for long.
  shm::Signal& signal() const {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): exchanging() implies a value.
    return exchanging() ? exchange_->signal() : channel_.header().step_signal;
  }
  bool exchanging() const { return exchanging_.load(std::memory_order_acquire); }
  // Stops for good. Once this returns, the stager touches the caller's memory no more.
  void Stop();

 private:
  // A place in an operation's tensors, so that a long list is walked only once.
  struct Cursor {
    uint64_t step = 0;
    uint32_t tensor = 0;
    uint64_t tensor_start = 0;  // That tensor's first position, with the tensors laid end to end.
  };

  bool AdvanceExchange(Exchange& exchange, const StagedOp& op);
  void PrefaultSlot();
  void CopyStep(const StagedOp& op, Cursor& cursor);
  void Pop();

  const shm::Channel& channel_;
  const Connection& connection_;
  int rank_;
  LazyRing<StagedTensor> tensors_;
  std::optional<Exchange> exchange_;
  std::atomic<bool> exchanging_ = false;

  // Guards the queue. It is never held during a copy, so that submitting does not wait for one.
  std::mutex queue_mutex_;
  LazyRing<StagedOp> ops_;
  uint64_t pushed_ = 0;
  uint64_t popped_ = 0;  // Changing this takes both mutexes.
  std::atomic<uint64_t> oldest_ = kNone;

  std::mutex copy_mutex_;
  bool stopped_ = false;
  uint64_t steps_before_ = 0;  // The number of steps in all earlier operations.
  uint64_t prefaulted_slots_ = 0;
  Cursor in_;
  Cursor out_;
};

}  // namespace gradbus::client
