#include "daemon/session/rank_channel.h"

#include <sched.h>

#include <algorithm>

namespace gradbus::session {
namespace {

[[noreturn]] void ThrowCorruptRing(uint64_t position) {
  Throw(ErrorCode::kInvalidArgument,
        "slot {} of its submission ring holds no valid descriptor; look for a stray write in that "
        "process",
        position);
}

}  // namespace

RankChannel::RankChannel(int file, const shm::ChannelGeometry& geometry, const Buffers& buffers,
                         int rank, int world_size)
    : channel_(file, geometry), buffers_(buffers), rank_(rank), world_size_(world_size) {}

const Request* RankChannel::Next() {
  const uint64_t available = channel_.header().published.load() - position_;
  if (available == 0) return nullptr;

  const auto op = channel_.ReadSlot<shm::OpDescriptor>(position_);
  if (op.tag != shm::SlotTag::kOp || available > channel_.geometry().ring_slots ||
      op.tensor_count >= available) {
    ThrowCorruptRing(position_);
  }
  ++position_;
  CheckSpec(op.spec);
  CheckTensorCount(op.spec.kind, op.tensor_count);
  request_.spec = op.spec;
  request_.timeout = BoundedTimeout(op.timeout_ms);

  descriptors_.clear();
  request_.shapes.clear();
  for (uint32_t i = 0; i < op.tensor_count; ++i, ++position_) {
    const auto& tensor =
        descriptors_.emplace_back(channel_.ReadSlot<shm::TensorDescriptor>(position_));
    if (tensor.tag != shm::SlotTag::kTensor) ThrowCorruptRing(position_);
    request_.shapes.push_back({tensor.count, tensor.chunk, tensor.first_rank});
  }
  CheckShapes(op.spec.kind, request_.shapes, world_size_);

  request_.staged_bytes = 0;
  request_.memory.clear();
  for (uint32_t i = 0; i < op.tensor_count; ++i) {
    const uint64_t inputs = InputRange(op.spec.kind, request_.shapes[i], rank_).size();
    const uint64_t outputs = OutputRange(op.spec.kind, request_.shapes[i], rank_).size();
    request_.memory.push_back(
        {Resolve(descriptors_[i].input, inputs * SizeOf(op.spec.input_type), "input", i),
         Resolve(descriptors_[i].output, outputs * SizeOf(op.spec.output_type), "output", i)});
  }
  request_.staging = request_.staged_bytes != 0 ? channel_.staging() : nullptr;
  return &request_;
}

std::byte* RankChannel::Resolve(shm::BufferRef ref, uint64_t bytes, const char* role,
                                uint32_t tensor) {
  if (bytes == 0 || ref.buffer == shm::kStagedBuffer) {
    request_.staged_bytes += bytes;
    return nullptr;
  }
  if (const auto live = buffers_.find(ref.buffer); live != buffers_.end()) {
    pinned_.push_back(live->second);
  } else if (const auto kept = kept_.find(ref.buffer); kept != kept_.end()) {
    pinned_.push_back(kept->second.segment);
  } else {
    Throw(ErrorCode::kOutOfRange,
          "the {} of tensor {} is in no buffer of that rank's; submit before freeing", role,
          tensor);
  }
  const shm::Segment& segment = *pinned_.back();
  if (ref.offset > segment.size() || bytes > segment.size() - ref.offset) {
    Throw(ErrorCode::kOutOfRange,
          "the {} of tensor {} is out of range: it needs {} bytes from offset {} of an allocation "
          "of {}; pass a count that fits",
          role, tensor, bytes, ref.offset, segment.size());
  }
  return segment.data() + ref.offset;
}

void RankChannel::ExpectLast() {
  if (cpu() == sched_getcpu()) return;
  channel_.header().imminent.store(completed_ + 1, std::memory_order_relaxed);
}

uint64_t RankChannel::StagedSteps() const {
  return channel_.header().steps_staged.load() - steps_before_;
}

void RankChannel::FinishSteps(uint64_t steps) {
  steps_finished_ = steps_before_ + steps;
  channel_.header().steps_finished.store(steps_finished_, std::memory_order_release);
  channel_.header().step_signal.Notify();
}

void RankChannel::Complete(const OpStats& stats) {
  steps_before_ = steps_finished_;
  channel_.result(++completed_) = {stats.sum_of_squares, stats.nonfinite_count,
                                   RankList::Of(stats.nonfinite_ranks)};
  shm::ChannelHeader& header = channel_.header();
  // Orders the results and the output buffers before the fence.
  header.completed.store(completed_, std::memory_order_release);
  header.fence_signal.Notify();
  header.step_signal.Notify();
  pinned_.clear();
  if (kept_.empty()) return;
  absl::erase_if(kept_, [this](const auto& entry) { return entry.second.until <= position_; });
}

void RankChannel::Fail(const Error& error) {
  failed_ = true;
  shm::ChannelHeader& header = channel_.header();
  header.failure = shm::WireError::Of(error);
  header.failed.store(1, std::memory_order_release);
  header.fence_signal.Notify();
  header.step_signal.Notify();
  pinned_.clear();
  kept_.clear();
}

void RankChannel::KeepIfNamed(uint64_t buffer, const std::shared_ptr<const shm::Segment>& segment) {
  if (failed_) return;
  const uint64_t unread = std::min<uint64_t>(channel_.header().published.load() - position_,
                                             channel_.geometry().ring_slots);
  for (uint64_t end = position_ + unread; end != position_; --end) {
    const auto slot = channel_.ReadSlot<shm::TensorDescriptor>(end - 1);
    if (slot.tag == shm::SlotTag::kTensor &&
        (slot.input.buffer == buffer || slot.output.buffer == buffer)) {
      kept_[buffer] = {segment, end};
      return;
    }
  }
}

}  // namespace gradbus::session
