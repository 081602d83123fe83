#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "client/connection.h"
#include "client/fence_tracker.h"
#include "client/gpu/device_contexts.h"
#include "client/gpu/gpu_stager.h"
#include "client/gpu/stream_signals.h"
#include "client/local_op.h"
#include "shm/channel.h"

namespace gradbus::client {

// What a stream does about an operation.
enum class StreamAction : uint8_t {
  kWait,        // It has the daemon launch the kernels, and waits for the result.
  kWaitLazily,  // It only waits.
  kFlush,       // It only has them launched.
};

// Both throw if the stream belongs to another context, and the second also if it is capturing a
// CUDA graph.
bool IsCapturing(const gpu::Context& context, void* stream);
void CheckStreamOf(const gpu::Context& context, void* stream);
// Looks up an address that must lie on the context's GPU, and throws if it does not.
GpuPointer PointerOn(const gpu::Context& context, uintptr_t address);

// Synchronizes a group's collectives with the streams of the rank's GPU. Streams write and wait on
// words of the channel, so no CPU thread waits for them. The group's submit lock guards it.
//
//   caller's stream:  ... gradients | write ready |   ... goes on ...   | wait for gate | optimizer
//   daemon:                            sees every rank's ready, reduces, advances the gate
//
// Submitting never makes a stream wait for a peer.
class StreamSync {
 public:
  // Borrows `connection`, `fences` and `devices`, which must outlive it.
  StreamSync(std::shared_ptr<const shm::Channel> channel, Connection& connection,
             FenceTracker& fences, DeviceContexts& devices, int ordinal);

  void CheckStream(void* stream) const { CheckStreamOf(context_, stream); }

  // Writes the descriptors of `op`'s tensors from ring position `first` on. If that throws, nothing
  // was queued. Hold the exports until the operation is published.
  void Describe(LocalOp& op, uint64_t first);
  // Has a stream mark the operation just described as ready. Its own descriptor is at `position`.
  void SignalReady(CUstream stream, uint64_t sequence, uint64_t position);

  // A wait holds the stream's later work until that operation is done, or the gate opens.
  void Wait(void* stream, uint64_t sequence, StreamAction action);
  // Holds it only until the staged operations up to that one are copied back.
  void WaitForCopiesBack(CUstream stream, uint64_t sequence);

 private:
  enum class Access : uint8_t { kRead, kWrite, kUpdate };

  // What Describe() has found out about the operation.
  struct OpInfo {
    bool fits = true;
    bool writes_mapped = false;  // The daemon writes some of its memory directly.
    // The last operation that may write this one's memory, if either of them stages that memory.
    // The daemon keeps operations in order, but not their copies.
    uint64_t after = 0;
    StagingPlan staging;
    shm::BufferRef region;
  };

  shm::BufferRef Locate(const void* data, uint64_t bytes, DataType type, Access access);
  void FindStagingRegion(const LocalOp& op);

  const std::shared_ptr<const shm::Channel> channel_;
  Connection& connection_;
  FenceTracker& fences_;
  DeviceContexts& devices_;
  const gpu::Context& context_;
  StreamSignals signals_;
  std::optional<GpuStager> stager_;  // Created by the first staged operation.
  uint64_t last_mapped_writer_ = 0;

  OpInfo info_;
  std::vector<shm::TensorDescriptor> descriptors_;
  std::vector<shm::AccumulatorDescriptor> accumulators_;
};

}  // namespace gradbus::client
