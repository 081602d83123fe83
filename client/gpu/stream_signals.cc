#include "client/gpu/stream_signals.h"

#include <utility>
#include <vector>

namespace gradbus::client {

CUdeviceptr RegisterWithCuda(const gpu::Context& context, std::span<std::byte> area) {
  const gpu::ContextScope scope(context);
  const gpu::Driver& cu = *context.driver;
  constexpr const char* kAction = "register the group's fences with CUDA";
  cu.Check(cu.cuMemHostRegister(area.data(), area.size(), CU_MEMHOSTREGISTER_DEVICEMAP), kAction);
  CUdeviceptr address = 0;
  const CUresult mapped = cu.cuMemHostGetDevicePointer(&address, area.data(), 0);
  if (mapped != CUDA_SUCCESS) cu.cuMemHostUnregister(area.data());
  cu.Check(mapped, kAction);
  return address;
}

StreamSignals::StreamSignals(std::shared_ptr<const shm::Channel> channel, DeviceContexts& devices,
                             const gpu::Context& context)
    : channel_(std::move(channel)),
      devices_(devices),
      context_(context),
      cu_(*context.driver),
      registered_(RegisterWithCuda(context, channel_->stream_area())),
      ready_writes_(cu_),
      other_uses_(cu_) {}

StreamSignals::~StreamSignals() {
  std::vector<CUevent> uses;
  ready_writes_.MoveTo(uses);
  other_uses_.MoveTo(uses);
  devices_.CleanUpAfter(context_, std::move(uses), [channel = channel_, &cu = cu_] {
    cu.cuMemHostUnregister(channel->stream_area().data());
  });
}

void StreamSignals::WriteReady(CUstream stream, uint64_t position, uint64_t sequence) {
  const std::scoped_lock lock(mutex_);
  ready_writes_.ForgetThrough(header().completed.load(std::memory_order_acquire));
  Write(stream, &channel_->ready(position), sequence);
  ready_writes_.Record(stream, sequence);
}

void StreamSignals::WriteCopiedBack(CUstream stream, uint64_t sequence) {
  const std::scoped_lock lock(mutex_);
  Write(stream, &header().copied_back, sequence);
  NoteUse(stream);
}

void StreamSignals::WriteAwaited(CUstream stream, uint64_t sequence) {
  const std::scoped_lock lock(mutex_);
  Write(stream, &header().stream_awaits, sequence);
  NoteUse(stream);
}

void StreamSignals::WaitForGate(CUstream stream, uint64_t sequence) {
  if (header().completed.load(std::memory_order_acquire) >= sequence) return;
  const std::scoped_lock lock(mutex_);
  ready_writes_.Await(stream, sequence);
  cu_.Check(
      cu_.cuStreamWaitValue64(stream, Address(&header().gate), sequence, CU_STREAM_WAIT_VALUE_GEQ),
      "make the stream wait");
  NoteUse(stream);
}

CUdeviceptr StreamSignals::Address(const void* word) const {
  return registered_ + (static_cast<const std::byte*>(word) - channel_->stream_area().data());
}

// By default the driver puts a barrier before the write, which orders the stream's earlier work.
void StreamSignals::Write(CUstream stream, const void* word, uint64_t value) const {
  cu_.Check(cu_.cuStreamWriteValue64(stream, Address(word), value, CU_STREAM_WRITE_VALUE_DEFAULT),
            "signal from the stream");
}

void StreamSignals::NoteUse(CUstream stream) {
  other_uses_.ForgetReached();
  other_uses_.Record(stream, 0);
}

}  // namespace gradbus::client
