#include "client/gpu/stream_link.h"

#include <algorithm>
#include <utility>

namespace gradbus::client {

StreamLink::StreamLink(std::shared_ptr<const shm::Channel> channel, Connection& connection,
                       Timeline& timeline, Gpus& gpus, int ordinal)
    : channel_(std::move(channel)),
      connection_(connection),
      timeline_(timeline),
      gpus_(gpus),
      context_(gpus.ContextOf(ordinal)),
      signals_(channel_, gpus, context_) {}

void StreamLink::CheckStream(void* stream) const {
  const gpu::ContextScope scope(context_);
  const gpu::Driver& cu = *context_.driver;
  CUcontext owner = nullptr;
  cu.Check(cu.cuStreamGetCtx(static_cast<CUstream>(stream), &owner), "use the stream");
  if (owner != context_.handle) {
    Throw(ErrorCode::kInvalidArgument,
          "the stream is not of the primary context of GPU {}, where the memory lies; pass one "
          "that is",
          context_.ordinal);
  }
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  cu.Check(cu.cuStreamIsCapturing(static_cast<CUstream>(stream), &capture), "use the stream");
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    Throw(ErrorCode::kUnsupported,
          "the stream is capturing a CUDA graph, whose replays the daemon would not see; call "
          "gradbus outside the capture");
  }
}

void StreamLink::Describe(LocalOp& op, uint64_t first) {
  const gpu::ContextScope scope(context_);
  found_ = {};
  descriptors_.clear();
  accumulators_.clear();
  for (size_t i = 0; i < op.tensors().size(); ++i) {
    const auto& [input, output, accumulator, in_place] = op.tensors()[i];
    shm::TensorDescriptor& descriptor =
        descriptors_.emplace_back(shm::TensorDescriptor::Of(op.shapes()[i]));
    descriptor.input = Locate(input.data, input.bytes, op.spec().input_type, false);
    descriptor.output = Locate(output.data, output.bytes, op.spec().output_type, true);
    if (!op.spec().schedule.accumulates) continue;
    accumulators_.emplace_back().memory =
        Locate(accumulator.data, accumulator.bytes, op.spec().reduce_type, true);
  }
  CheckStream(op.stream());
  // A tensor that overruns its allocation goes to the daemon, which refuses it to every rank.
  if (found_.fits) op.CheckOverlap();

  if (!found_.staging.copies.empty()) FindStagingRoom(op);
  for (const shm::TensorDescriptor& descriptor : descriptors_) {
    channel_->WriteSlot(first++, descriptor);
  }
  for (const shm::AccumulatorDescriptor& descriptor : accumulators_) {
    channel_->WriteSlot(first++, descriptor);
  }
}

shm::BufferRef StreamLink::Locate(const void* data, uint64_t bytes, DataType type, bool written) {
  if (bytes == 0) return {};
  const auto address = reinterpret_cast<uintptr_t>(data);
  const std::optional<GpuPointer> pointer = GpuPointer::At(address);
  if (!pointer) ThrowMixedMemory();
  if (pointer->ordinal != context_.ordinal) {
    Throw(ErrorCode::kInvalidArgument,
          "it uses GPU {}, but got memory of GPU {}; join as another rank, or another group, for "
          "each",
          context_.ordinal, pointer->ordinal);
  }
  const Range addresses = {address, address + bytes};
  const Exports::Location location =
      gpus_.exports().Locate(context_, *pointer, addresses, SizeOf(type));
  if (location.ref.buffer == shm::kOverrunBuffer) {
    found_.fits = false;
    return location.ref;
  }
  if (stager_) {
    found_.needs_copy_back = std::max(found_.needs_copy_back, stager_->LastWriterOf(addresses));
  }
  if (location.ref.buffer != shm::kStagedBuffer) {
    found_.writes_mapped |= written;
    return location.ref;
  }
  found_.stages_mappable |= location.mappable;
  return {shm::kStagedBuffer, found_.staging.Add(addresses, written)};
}

void StreamLink::FindStagingRoom(const LocalOp& op) {
  if (!stager_) stager_.emplace(connection_, timeline_, gpus_, context_, signals_);
  found_.room = stager_->FindRoom(found_.staging.bytes, op.spec().kind == OpKind::kScatter);
  found_.needs_copy_back = std::max(found_.needs_copy_back, found_.room.after);
  const auto place = [&start = found_.room.start](shm::BufferRef& ref) {
    if (ref.buffer == shm::kStagedBuffer) ref = {start.buffer, start.offset + ref.offset};
  };
  for (shm::TensorDescriptor& descriptor : descriptors_) {
    place(descriptor.input);
    place(descriptor.output);
  }
  for (shm::AccumulatorDescriptor& descriptor : accumulators_) place(descriptor.memory);
}

// An operation may read what earlier ones write. The daemon sees to that, but not for copies.
void StreamLink::Announce(const LocalOp& op, uint64_t sequence, uint64_t position) {
  const gpu::ContextScope scope(context_);
  auto* stream = static_cast<CUstream>(op.stream());
  if (stager_ && found_.needs_copy_back != 0) {
    stager_->WaitForCopiesBack(stream, found_.needs_copy_back);
  }
  if (stager_ && !found_.staging.copies.empty()) {
    stager_->CopyIn(stream, std::move(found_.staging), found_.room,
                    found_.stages_mappable ? last_mapped_writer_ : 0, position, sequence);
  } else {
    signals_.WriteReady(stream, position, sequence);
  }
  if (found_.writes_mapped) last_mapped_writer_ = sequence;
}

void StreamLink::Wait(void* stream, uint64_t sequence) {
  const gpu::ContextScope scope(context_);
  auto* waiter = static_cast<CUstream>(stream);
  if (stager_) stager_->WaitForCopiesBack(waiter, sequence);
  signals_.WaitForGate(waiter, sequence);
}

}  // namespace gradbus::client
