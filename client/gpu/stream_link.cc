#include "client/gpu/stream_link.h"

#include <utility>

namespace gradbus::client {

StreamLink::StreamLink(std::shared_ptr<const shm::Channel> channel, Connection& connection,
                       Gpus& gpus, int ordinal)
    : channel_(std::move(channel)),
      gpus_(gpus),
      context_(gpus.ContextOf(ordinal)),
      cu_(*context_.driver),
      staging_(connection, gpus, context_),
      staged_(channel_->geometry().max_ops) {
  descriptors_.reserve(kMaxTensorsPerOp);
  accumulators_.reserve(kMaxTensorsPerOp);
  const gpu::ContextScope scope(context_);
  const std::span<std::byte> area = channel_->stream_area();
  constexpr const char* kAction = "register the group's fences with CUDA";
  cu_.Check(cu_.cuMemHostRegister(area.data(), area.size(), CU_MEMHOSTREGISTER_DEVICEMAP), kAction);
  const CUresult mapped = cu_.cuMemHostGetDevicePointer(&registered_, area.data(), 0);
  if (mapped != CUDA_SUCCESS) cu_.cuMemHostUnregister(area.data());
  cu_.Check(mapped, kAction);
}

StreamLink::~StreamLink() {
  gpus_.Retire(context_, [channel = channel_, &cu = cu_] {
    cu.cuMemHostUnregister(channel->stream_area().data());
  });
}

void StreamLink::CheckStream(CUstream stream) const {
  CUcontext owner = nullptr;
  cu_.Check(cu_.cuStreamGetCtx(stream, &owner), "use the stream");
  if (owner != context_.handle) {
    Throw(ErrorCode::kInvalidArgument,
          "the stream is not of the primary context of GPU {}, where the memory lies; pass one "
          "that is",
          context_.ordinal);
  }
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  cu_.Check(cu_.cuStreamIsCapturing(stream, &capture), "use the stream");
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    Throw(ErrorCode::kUnsupported,
          "the stream is capturing a CUDA graph, whose replays the daemon would not see; call "
          "gradbus outside the capture");
  }
}

void StreamLink::Describe(LocalOp& op, uint64_t first) {
  const gpu::ContextScope scope(context_);
  staging_.Clear();
  descriptors_.clear();
  accumulators_.clear();
  bool fits = true;
  for (size_t i = 0; i < op.tensors().size(); ++i) {
    const auto& [input, output, accumulator, in_place] = op.tensors()[i];
    shm::TensorDescriptor& descriptor =
        descriptors_.emplace_back(shm::TensorDescriptor::Of(op.shapes()[i]));
    descriptor.input = Locate(input.data, input.bytes, op.spec().input_type, false, fits);
    descriptor.output = Locate(output.data, output.bytes, op.spec().output_type, true, fits);
    if (!op.spec().schedule.accumulates) continue;
    accumulators_.emplace_back().memory =
        Locate(accumulator.data, accumulator.bytes, op.spec().reduce_type, true, fits);
  }
  CheckStream(static_cast<CUstream>(op.stream()));
  // A tensor that overruns its allocation goes to the daemon, which refuses it to every rank.
  if (fits) op.CheckOverlap();

  const uint64_t staging = staging_.Reserve();
  for (shm::TensorDescriptor& descriptor : descriptors_) {
    for (shm::BufferRef* ref : {&descriptor.input, &descriptor.output}) {
      if (ref->buffer == shm::kStagedBuffer) ref->buffer = staging;
    }
    channel_->WriteSlot(first++, descriptor);
  }
  for (shm::AccumulatorDescriptor& descriptor : accumulators_) {
    if (descriptor.memory.buffer == shm::kStagedBuffer) descriptor.memory.buffer = staging;
    channel_->WriteSlot(first++, descriptor);
  }
}

shm::BufferRef StreamLink::Locate(const void* data, uint64_t bytes, DataType type, bool written,
                                  bool& fits) {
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
  const Exports::Location location = gpus_.exports().Locate(context_, *pointer, addresses);
  fits &= location.fits;
  // Kernels cannot reach an element that is not aligned, but copies can.
  const bool reachable =
      location.ref.buffer != shm::kStagedBuffer && (address % SizeOf(type) == 0 || !location.fits);
  return reachable ? location.ref
                   : shm::BufferRef{shm::kStagedBuffer, staging_.Add(addresses, written)};
}

void StreamLink::Announce(const LocalOp& op, uint64_t sequence, uint64_t position) {
  const gpu::ContextScope scope(context_);
  auto* stream = static_cast<CUstream>(op.stream());
  const shm::ChannelHeader& header = channel_->header();
  const bool staged = !staging_.empty();
  staged_[sequence % staged_.size()] = staged;
  // The operation may read what earlier ones write. The daemon sees to that, but not for copies.
  if (last_staged_ != 0) WaitFor(stream, header.gpu_staging, (2 * last_staged_) + 1);
  if (staged) {
    WaitFor(stream, header.gate, sequence - 1);
    staging_.CopyIn(stream);
    Write(stream, &header.gpu_staging, 2 * sequence);
  }
  Write(stream, &channel_->ready(position), sequence);
}

void StreamLink::CopyBack(const LocalOp& op, uint64_t sequence) {
  if (staging_.empty()) return;
  const gpu::ContextScope scope(context_);
  auto* stream = static_cast<CUstream>(op.stream());
  const shm::ChannelHeader& header = channel_->header();
  WaitFor(stream, header.gate, sequence);
  staging_.CopyOut(stream);
  Write(stream, &header.gpu_staging, (2 * sequence) + 1);
  last_staged_ = sequence;
}

void StreamLink::Wait(void* stream, uint64_t sequence) {
  const gpu::ContextScope scope(context_);
  auto* waiter = static_cast<CUstream>(stream);
  CheckStream(waiter);
  if (staged_[sequence % staged_.size()]) {
    WaitFor(waiter, channel_->header().gpu_staging, (2 * sequence) + 1);
  } else {
    WaitFor(waiter, channel_->header().gate, sequence);
  }
}

CUdeviceptr StreamLink::Address(const void* word) const {
  return registered_ + (static_cast<const std::byte*>(word) - channel_->stream_area().data());
}

void StreamLink::WaitFor(CUstream stream, const std::atomic<uint64_t>& word, uint64_t value) const {
  if (word.load(std::memory_order_acquire) >= value) return;
  cu_.Check(cu_.cuStreamWaitValue64(stream, Address(&word), value, CU_STREAM_WAIT_VALUE_GEQ),
            "make the stream wait");
}

// By default the driver puts a barrier before the write, which orders the stream's earlier work.
void StreamLink::Write(CUstream stream, const void* word, uint64_t value) const {
  cu_.Check(cu_.cuStreamWriteValue64(stream, Address(word), value, CU_STREAM_WRITE_VALUE_DEFAULT),
            "signal from the stream");
}

}  // namespace gradbus::client
