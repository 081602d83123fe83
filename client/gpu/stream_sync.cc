#include "client/gpu/stream_sync.h"

#include <algorithm>
#include <utility>

namespace gradbus::client {

bool IsCapturing(const gpu::Context& context, void* stream) {
  const gpu::ContextScope scope(context);
  const gpu::Driver& cu = *context.driver;
  CUcontext owner = nullptr;
  cu.Check(cu.cuStreamGetCtx(static_cast<CUstream>(stream), &owner), "use the stream");
  if (owner != context.handle) {
    Throw(ErrorCode::kInvalidArgument,
          "the stream is not of the primary context of GPU {}, where the memory lies; pass one "
          "that is",
          context.ordinal);
  }
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  cu.Check(cu.cuStreamIsCapturing(static_cast<CUstream>(stream), &capture), "use the stream");
  return capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

void CheckStreamOf(const gpu::Context& context, void* stream) {
  if (!IsCapturing(context, stream)) return;
  Throw(ErrorCode::kUnsupported,
        "the stream is capturing a CUDA graph, which takes only collectives and the waits for "
        "those; send, receive and wait for earlier operations outside the capture");
}

GpuPointer PointerOn(const gpu::Context& context, uintptr_t address) {
  const std::optional<GpuPointer> pointer = GpuPointer::At(address);
  if (!pointer) ThrowMixedMemory();
  if (pointer->ordinal != context.ordinal) {
    Throw(ErrorCode::kInvalidArgument,
          "it uses GPU {}, but got memory of GPU {}; join as another rank, or another group, for "
          "each",
          context.ordinal, pointer->ordinal);
  }
  return *pointer;
}

StreamSync::StreamSync(std::shared_ptr<const shm::Channel> channel, Connection& connection,
                       FenceTracker& fences, DeviceContexts& devices, int ordinal)
    : channel_(std::move(channel)),
      connection_(connection),
      fences_(fences),
      devices_(devices),
      context_(devices.ContextOf(ordinal)),
      signals_(channel_, devices, context_) {}

void StreamSync::Describe(LocalOp& op, uint64_t first) {
  const gpu::ContextScope scope(context_);
  info_ = {};
  descriptors_.clear();
  accumulators_.clear();
  for (size_t i = 0; i < op.tensors().size(); ++i) {
    const auto& [input, output, accumulator, in_place] = op.tensors()[i];
    shm::TensorDescriptor& descriptor =
        descriptors_.emplace_back(shm::TensorDescriptor::Of(op.shapes()[i]));
    descriptor.input = Locate(input.data, input.bytes, op.spec().input_type, Access::kRead);
    descriptor.output = Locate(output.data, output.bytes, op.spec().output_type, Access::kWrite);
    if (!op.spec().schedule.accumulates) continue;
    accumulators_.emplace_back().memory =
        Locate(accumulator.data, accumulator.bytes, op.spec().reduce_type, Access::kUpdate);
  }
  // A tensor that overruns its allocation goes to the daemon, which refuses it to every rank.
  if (info_.fits) op.CheckOverlap();

  if (!info_.staging.copies.empty() || info_.after != 0) FindStagingRegion(op);
  for (const shm::TensorDescriptor& descriptor : descriptors_) {
    channel_->WriteSlot(first++, descriptor);
  }
  for (const shm::AccumulatorDescriptor& descriptor : accumulators_) {
    channel_->WriteSlot(first++, descriptor);
  }
}

shm::BufferRef StreamSync::Locate(const void* data, uint64_t bytes, DataType type, Access access) {
  if (bytes == 0) return {};
  const auto address = reinterpret_cast<uintptr_t>(data);
  const GpuPointer pointer = PointerOn(context_, address);
  const Range addresses = {address, address + bytes};
  const Exports::Location location =
      devices_.exports().Locate(context_, pointer, addresses, SizeOf(type));
  if (location.ref.buffer == shm::kOverrunBuffer) {
    info_.fits = false;
    return location.ref;
  }
  const bool staged = location.ref.buffer == shm::kStagedBuffer;
  const bool written = access != Access::kRead;
  // A staged output depends on no earlier operation, since copies back keep their order.
  if (!staged || access != Access::kWrite) {
    if (stager_) info_.after = std::max(info_.after, stager_->LastWriterOf(addresses));
    if (staged && location.mappable) info_.after = std::max(info_.after, last_mapped_writer_);
  }
  if (!staged) {
    info_.writes_mapped |= written;
    return location.ref;
  }
  return {shm::kStagedBuffer, info_.staging.Add(addresses, written)};
}

void StreamSync::FindStagingRegion(const LocalOp& op) {
  if (!stager_) stager_.emplace(connection_, fences_, devices_, context_, signals_);
  // Even an operation that stages nothing, and only follows one that does, takes a place in the
  // ring.
  info_.staging.bytes = std::max(info_.staging.bytes, StagingPlan::kAlignment);
  info_.region = stager_->FindRegion(info_.staging.bytes, op.spec().kind == OpKind::kScatter);
  const auto place = [&start = info_.region](shm::BufferRef& ref) {
    if (ref.buffer == shm::kStagedBuffer) ref = {start.buffer, start.offset + ref.offset};
  };
  for (shm::TensorDescriptor& descriptor : descriptors_) {
    place(descriptor.input);
    place(descriptor.output);
  }
  for (shm::AccumulatorDescriptor& descriptor : accumulators_) place(descriptor.memory);
}

void StreamSync::SignalReady(CUstream stream, uint64_t sequence, uint64_t position) {
  const gpu::ContextScope scope(context_);
  if (stager_ && info_.staging.bytes != 0) {
    stager_->Push(stream, std::move(info_.staging), info_.region.offset, info_.after, position,
                  sequence);
  } else {
    signals_.WriteReady(stream, position, sequence);
  }
  if (info_.writes_mapped) last_mapped_writer_ = sequence;
}

void StreamSync::Wait(void* stream, uint64_t sequence, StreamAction action) {
  const gpu::ContextScope scope(context_);
  auto* waiter = static_cast<CUstream>(stream);
  if (action != StreamAction::kWaitLazily) signals_.WriteAwaited(waiter, sequence);
  if (action == StreamAction::kFlush) return;
  WaitForCopiesBack(waiter, sequence);
  signals_.WaitForGate(waiter, sequence);
}

void StreamSync::WaitForCopiesBack(CUstream stream, uint64_t sequence) {
  if (!stager_) return;
  const gpu::ContextScope scope(context_);
  stager_->WaitForCopiesBack(stream, sequence);
}

}  // namespace gradbus::client
