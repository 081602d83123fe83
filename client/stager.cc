#include "client/stager.h"

#include <cstring>

namespace gradbus::client {

Stager::Stager(const shm::Channel& channel, const Connection& connection, int rank)
    : channel_(channel),
      connection_(connection),
      rank_(rank),
      tensors_(channel.geometry().ring_slots),
      ops_(channel.geometry().max_ops) {}

void Stager::Push(const StagedOp& op) {
  const std::scoped_lock lock(queue_mutex_);
  ops_[pushed_] = op;
  if (pushed_++ == popped_) oldest_.store(op.sequence, std::memory_order_release);
}

void Stager::Pop() {
  const std::scoped_lock lock(queue_mutex_);
  ++popped_;
  oldest_.store(popped_ == pushed_ ? kNone : ops_[popped_].sequence, std::memory_order_release);
}

bool Stager::Advance() {
  const std::scoped_lock lock(copy_mutex_);
  if (stopped_ || oldest() == kNone) return false;
  const StagedOp& op = ops_[popped_];
  shm::ChannelHeader& header = channel_.header();

  // Filling comes first: it keeps the daemon busy, and the slot just emptied is still in cache.
  if (in_.step < op.steps.count() && in_.step < out_.step + op.steps.slots()) {
    PrefaultSlot();
    CopyIn(op);
    header.steps_staged.store(steps_before_ + in_.step);
    connection_.WakeDaemon(header);
    return true;
  }
  if (header.steps_finished.load(std::memory_order_acquire) <= steps_before_ + out_.step) {
    return false;
  }
  CopyOut(op);
  if (out_.step == op.steps.count()) {
    steps_before_ += out_.step;
    in_ = out_ = {};
    Pop();
    header.fence_signal.Notify();
  }
  return true;
}

// The daemon may write more of a slot than the inputs fill.
void Stager::PrefaultSlot() {
  const StagingGeometry& geometry = channel_.geometry().staging;
  if (in_.step != prefaulted_slots_ || prefaulted_slots_ == geometry.slots) return;
  shm::Prefault(channel_.staging() + (prefaulted_slots_++ * geometry.slot_bytes),
                geometry.slot_bytes);
}

void Stager::Stop() {
  const std::scoped_lock lock(copy_mutex_);
  stopped_ = true;
}

// Calls `copy` with each tensor in the cursor's step and the elements of it that the step holds.
template <class Copy>
void Stager::WalkStep(const StagedOp& op, Cursor& cursor, Copy copy) {
  const Range positions = op.steps.Positions(cursor.step);
  while (cursor.tensor < op.tensor_count && cursor.tensor_start < positions.end) {
    const StagedTensor& entry = tensor(op.first_tensor + cursor.tensor);
    const uint64_t start = cursor.tensor_start;
    const Range held = positions.Intersect({start, start + entry.shape.count});
    copy(entry, Range{held.begin - start, held.end - start});
    if (start + entry.shape.count > positions.end) break;
    cursor.tensor_start += entry.shape.count;
    ++cursor.tensor;
  }
  ++cursor.step;
}

void Stager::CopyIn(const StagedOp& op) {
  WalkStep(op, in_, [&](const StagedTensor& entry, Range held) {
    const auto copy = [&](const std::byte* memory, Range own, DataType type, auto offset) {
      const Range part = own.Intersect(held);
      if (memory == nullptr || part.empty()) return;
      std::memcpy(channel_.staging() + (op.steps.*offset)(in_.step, in_.tensor_start + part.begin),
                  memory + ((part.begin - own.begin) * SizeOf(type)), part.size() * SizeOf(type));
    };
    copy(entry.input, InputRange(op.spec, entry.shape, rank_), op.spec.input_type,
         &Steps::InputOffset);
    copy(entry.accumulator, AccumulatorRange(op.spec, entry.shape, rank_), op.spec.reduce_type,
         &Steps::AccumulatorOffset);
  });
}

void Stager::CopyOut(const StagedOp& op) {
  WalkStep(op, out_, [&](const StagedTensor& entry, Range held) {
    const auto copy = [&](std::byte* memory, Range own, DataType type, auto offset) {
      const Range part = own.Intersect(held);
      if (memory == nullptr || part.empty()) return;
      std::memcpy(
          memory + ((part.begin - own.begin) * SizeOf(type)),
          channel_.staging() + (op.steps.*offset)(out_.step, out_.tensor_start + part.begin),
          part.size() * SizeOf(type));
    };
    copy(entry.output, OutputRange(op.spec, entry.shape, rank_), op.spec.output_type,
         &Steps::OutputOffset);
    copy(entry.accumulator, AccumulatorRange(op.spec, entry.shape, rank_), op.spec.reduce_type,
         &Steps::AccumulatorOffset);
  });
}

}  // namespace gradbus::client
