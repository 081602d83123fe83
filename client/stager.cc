#include "client/stager.h"

#include <cstring>

namespace gradbus::client {

Stager::Stager(const shm::Channel& channel, const Connection& connection, int rank)
    : channel_(channel),
      connection_(connection),
      rank_(rank),
      tensors_(channel.geometry().ring_slots),
      ops_(channel.geometry().max_ops) {}

void Stager::OpenExchange(int file, int world_size) try {
  exchange_.emplace(file, channel_.geometry().staging, world_size);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it stages everything instead.
}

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

bool Stager::Advance(bool only_small) {
  // Another thread may hold the mutex for one phase after another.
  if (only_small && exchanging()) return false;
  const std::scoped_lock lock(copy_mutex_);
  if (stopped_ || oldest() == kNone) return false;
  StagedOp& op = ops_[popped_];
  if (only_small && !op.small) return false;
  shm::ChannelHeader& header = channel_.header();
  if (op.offered) {
    const uint64_t verdict = header.verdict.load(std::memory_order_acquire);
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only a rank with an exchange offers.
    if (verdict == shm::Verdict(op.sequence, true)) return AdvanceExchange(*exchange_, op);
    if (verdict != shm::Verdict(op.sequence, false)) return false;
    op.offered = false;
  }

  // Filling comes first: it keeps the daemon busy, and the slot just emptied is still in cache.
  if (in_.step < op.steps.count() && in_.step < out_.step + op.steps.slots()) {
    PrefaultSlot();
    CopyStep(op, in_);
    header.steps_staged.store(steps_before_ + in_.step);
    connection_.WakeDaemon(header);
    return true;
  }
  if (header.steps_finished.load(std::memory_order_acquire) <= steps_before_ + out_.step) {
    return false;
  }
  CopyStep(op, out_);
  if (out_.step == op.steps.count()) {
    steps_before_ += out_.step;
    in_ = out_ = {};
    Pop();
    header.fence_signal.Notify();
  }
  return true;
}

bool Stager::AdvanceExchange(Exchange& exchange, const StagedOp& op) {
  shm::ChannelHeader& header = channel_.header();
  const bool starts = !exchange.running();
  if (starts) {
    for (uint32_t i = 0; i < op.tensor_count; ++i) {
      const StagedTensor& entry = tensor(op.first_tensor + i);
      exchange.AddTensor(entry.shape, {entry.input, entry.output});
    }
    exchange.Start(op.spec, header.assignment);
    exchanging_ = true;
  }
  if (!exchange.Advance()) return starts;
  header.exchange_progress.store(exchange.progress(), std::memory_order_relaxed);
  if (exchange.running()) return true;
  exchanging_ = false;
  header.exchange_stats = exchange.stats();
  const uint64_t sequence = op.sequence;
  Pop();
  header.exchanged.store(sequence);
  connection_.WakeDaemon(header);
  return true;
}

// Touches a whole slot before its first use, since the daemon may write more than the inputs fill.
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

// Copies the cursor's step between the caller's memory and its slot, and advances the cursor.
void Stager::CopyStep(const StagedOp& op, Cursor& cursor) {
  const bool inward = &cursor == &in_;
  const Range positions = op.steps.Positions(cursor.step);
  while (cursor.tensor < op.tensor_count && cursor.tensor_start < positions.end) {
    const StagedTensor& entry = tensor(op.first_tensor + cursor.tensor);
    const uint64_t start = cursor.tensor_start;
    const Range held = positions.Intersect({start, start + entry.shape.count});
    const auto copy = [&](const std::byte* memory, Range own, DataType type, auto offset) {
      const Range shared = own.Intersect({held.begin - start, held.end - start});
      if (memory == nullptr || shared.empty()) return;
      std::byte* slot = channel_.staging() + (op.steps.*offset)(cursor.step, start + shared.begin);
      auto* user = const_cast<std::byte*>(memory) + ((shared.begin - own.begin) * SizeOf(type));
      std::memcpy(inward ? slot : user, inward ? user : slot, shared.size() * SizeOf(type));
    };
    if (inward) {
      copy(entry.input, InputRange(op.spec, entry.shape, rank_), op.spec.input_type,
           &Steps::InputOffset);
    } else {
      copy(entry.output, OutputRange(op.spec, entry.shape, rank_), op.spec.output_type,
           &Steps::OutputOffset);
    }
    copy(entry.accumulator, AccumulatorRange(op.spec, entry.shape, rank_), op.spec.reduce_type,
         &Steps::AccumulatorOffset);
    if (start + entry.shape.count > positions.end) break;
    cursor.tensor_start += entry.shape.count;
    ++cursor.tensor;
  }
  ++cursor.step;
}

}  // namespace gradbus::client
