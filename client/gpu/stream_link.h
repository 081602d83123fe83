#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "client/connection.h"
#include "client/gpu/gpus.h"
#include "client/gpu/staging_area.h"
#include "client/local_op.h"
#include "shm/channel.h"

namespace gradbus::client {

// Ties a group's fences to the streams of the rank's GPU. Streams write and wait on words of the
// channel, so no host thread waits for them. The group's submit lock guards it.
//
//   caller's stream:  ... gradients | write ready |   ... goes on ...   | wait for gate | optimizer
//   daemon:                            sees every rank's ready, reduces, advances the gate
class StreamLink {
 public:
  // Borrows `connection` and `gpus`, which must outlive it.
  StreamLink(std::shared_ptr<const shm::Channel> channel, Connection& connection, Gpus& gpus,
             int ordinal);
  StreamLink(const StreamLink&) = delete;
  StreamLink& operator=(const StreamLink&) = delete;
  // The gate must be open by now. The channel stays registered until the streams have passed it.
  ~StreamLink();

  // Writes the descriptors of `op`'s tensors from ring position `first` on. If that throws, nothing
  // was queued. Hold the exports until the operation is published.
  void Describe(LocalOp& op, uint64_t first);
  // Has the stream announce the operation just described, whose own descriptor is at `position`.
  void Announce(const LocalOp& op, uint64_t sequence, uint64_t position);
  // Call this once it is published. It makes the stream wait for the operation, and the driver may
  // hold up any call while another thread waits for that stream.
  void CopyBack(const LocalOp& op, uint64_t sequence);

  // Holds the stream's later work until that operation on the GPU is done or has failed.
  void Wait(void* stream, uint64_t sequence);

 private:
  void CheckStream(CUstream stream) const;
  shm::BufferRef Locate(const void* data, uint64_t bytes, DataType type, bool written, bool& fits);
  CUdeviceptr Address(const void* word) const;
  void WaitFor(CUstream stream, const std::atomic<uint64_t>& word, uint64_t value) const;
  void Write(CUstream stream, const void* word, uint64_t value) const;

  const std::shared_ptr<const shm::Channel> channel_;
  Gpus& gpus_;
  const gpu::Context& context_;
  const gpu::Driver& cu_;
  CUdeviceptr registered_ = 0;  // Where streams see the channel.
  StagingArea staging_;
  std::vector<shm::TensorDescriptor> descriptors_;
  std::vector<shm::AccumulatorDescriptor> accumulators_;
  std::vector<bool> staged_;  // Of the recent operations.
  uint64_t last_staged_ = 0;
};

}  // namespace gradbus::client
