// The part of Group that captures collectives into CUDA graphs, and replays them.
#include "client/group.h"

namespace gradbus::client {

uint64_t Group::Capture(const gpu::Context& context, const OpenReplayGroup& open_replay_group) {
  if (!open_replay_group) CheckStreamOf(context, op_.stream());
  if (!graphs_owner_) {
    fences_.Wait(shm::kJoinSequence, kMaxTimeout);
    graphs_owner_ =
        std::make_unique<GraphCapture>(*this, open_replay_group(assignment()), devices_, context);
    graphs_ = graphs_owner_.get();
    const gpu::RelaxedCaptureScope relaxed(*context.driver);
    PrecedeReplays();
  }
  return kCapturedFence | graphs_owner_->Capture(op_, submitted_ - shm::kJoinSequence);
}

void Group::PrecedeReplays() {
  // Staged copies are queued now, since they could not pass a replay that waits for them.
  if (streams_) streams_->WaitForCopiesBack(graphs_owner_->eager_stream(), submitted_);
  graphs_owner_->PrecedeReplays(submitted_);
}

void Group::AwaitCompletion(uint64_t sequence) const {
  NoteAwaited(sequence);
  shm::ChannelHeader& header = channel_->header();
  for (;;) {
    const uint32_t seen = header.fence_signal.Read();
    // The failure is read first, since nothing completes after it.
    const bool failed = fences_.failed();
    if (header.completed.load() >= sequence) return;
    if (failed) throw fences_.Cause();
    header.fence_signal.Sleep(seen, kNever);
  }
}

GraphCapture& Group::GraphsOf(uint64_t fence) const {
  GraphCapture* graphs = graphs_;
  if (graphs == nullptr || fence == kCapturedFence ||
      fence - kCapturedFence > graphs->last_number())
    ThrowBadFence(fence);
  return *graphs;
}

void Group::ThrowCaptured() const {
  Throw(ErrorCode::kInvalidArgument,
        "an operation of group {:?} is in a CUDA graph, so only a stream can wait for it, and it "
        "has no statistics; have a stream of the capture wait for it",
        name_);
}

void Group::Replay(const CapturedOp& op, const Group& original) {
  original.AwaitCompletion(channel_->header().replays_follow.load());
  op_timeout_ = original.op_timeout_.load();
  daemon_timeout_ = original.daemon_timeout_.load();
  const std::scoped_lock lock(submit_mutex_);
  const uint64_t sequence = submitted_.load(std::memory_order_relaxed) + 1;
  if (!fences_.gate().NoteReplay(sequence) || fences_.failed()) throw fences_.Cause();
  const uint64_t slots = shm::SlotsOf(op.spec, op.tensors.size());
  CheckQueueSpace(sequence, slots);
  const auto held = devices_.exports().Hold();
  const auto locate = [this](const auto& side) {
    const auto begin = reinterpret_cast<uintptr_t>(side.data);
    if (side.bytes == 0) return shm::BufferRef();
    if (const auto ref = devices_.exports().Lookup({begin, begin + side.bytes})) return *ref;
    Throw(ErrorCode::kOutOfRange,
          "a CUDA graph replays a collective of group {:?} on memory that was freed or unshared; "
          "capture it again",
          name_);
  };
  for (size_t i = 0; i < op.tensors.size(); ++i) {
    auto tensor = shm::TensorDescriptor::Of(op.shapes[i]);
    tensor.input = locate(op.tensors[i].input);
    tensor.output = locate(op.tensors[i].output);
    channel_->WriteSlot(position_ + 1 + i, tensor);
    if (!op.spec.schedule.accumulates) continue;
    channel_->WriteSlot(position_ + 1 + op.tensors.size() + i,
                        shm::AccumulatorDescriptor{.memory = locate(op.tensors[i].accumulator)});
  }
  // The graph has come this far, so the inputs are ready and the wait follows at once.
  channel_->WriteSlot(
      position_, shm::OpDescriptor{
                     .tensor_count = static_cast<uint32_t>(op.tensors.size()),
                     .spec = op.spec,
                     .timeout_ms = op.timeout_ms != 0 ? op.timeout_ms : op_timeout_.load().count(),
                     .ready = sequence,
                     .capture = op.shapes[0].capture});
  NoteAwaited(sequence);
  channel_->header().gate.fetch_sub(1);
  Recent(sequence) = {position_ += slots, Memory::kOnGpu, kTouchedOutputs};
  submitted_.store(sequence, std::memory_order_release);
  Publish();
}

}  // namespace gradbus::client
