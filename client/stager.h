#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "base/operation.h"
#include "base/steps.h"
#include "client/connection.h"
#include "client/lazy_ring.h"
#include "shm/channel.h"

namespace gradbus::client {

// A tensor's sides that lie in ordinary memory. The others are null.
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
  uint64_t first_tensor = 0;  // Ring position.
  uint32_t tensor_count = 0;
};

// Moves ordinary memory through a channel's staging slots, a step at a time, so that copying in,
// reducing and copying out overlap. It finishes one operation before it reads the next one's
// input, which may be the same memory.
//
// It has no thread of its own; any thread may call Advance(). It never allocates.
class Stager {
 public:
  static constexpr uint64_t kNone = UINT64_MAX;

  // Borrows `channel` and `connection`, which must outlive it.
  Stager(const shm::Channel& channel, const Connection& connection, int rank);

  // Only before the first Push().
  void SetRank(int rank) { rank_ = rank; }

  // The submitter fills the entries of its ring positions, then pushes the operation.
  StagedTensor& tensor(uint64_t position) { return tensors_[position]; }
  void Push(const StagedOp& op);

  // The first operation whose results are not all back in the caller's memory, or kNone.
  uint64_t oldest() const { return oldest_.load(std::memory_order_acquire); }

  // Copies one step in or out, and returns whether there was one to copy.
  bool Advance();
  // Copies what it can of that operation, if it is the oldest.
  void CatchUp(uint64_t sequence) {
    while (oldest() == sequence && Advance()) {
    }
  }
  // Once this returns, the caller's memory is touched no more.
  void Stop();

 private:
  // A place in an operation's tensors, so that a long list is walked only once.
  struct Cursor {
    uint64_t step = 0;
    uint32_t tensor = 0;
    uint64_t tensor_start = 0;  // Position.
  };

  void PrefaultSlot();
  void CopyStep(const StagedOp& op, Cursor& cursor);
  void Pop();

  const shm::Channel& channel_;
  const Connection& connection_;
  int rank_;
  LazyRing<StagedTensor> tensors_;

  // Never held during a copy, so that submitting does not wait for one.
  std::mutex queue_mutex_;
  LazyRing<StagedOp> ops_;
  uint64_t pushed_ = 0;
  uint64_t popped_ = 0;  // Changing this takes both mutexes.
  std::atomic<uint64_t> oldest_ = kNone;

  std::mutex copy_mutex_;
  bool stopped_ = false;
  uint64_t steps_before_ = 0;  // Of earlier operations.
  uint64_t prefaulted_slots_ = 0;
  Cursor in_;
  Cursor out_;
};

}  // namespace gradbus::client
