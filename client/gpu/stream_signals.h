#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "client/gpu/device_contexts.h"
#include "client/gpu/stream_events.h"
#include "shm/channel.h"

namespace gradbus::client {

// Lets streams reach `area`, and returns its device address.
CUdeviceptr RegisterWithCuda(const gpu::Context& context, std::span<std::byte> area);

// Makes streams write, and wait on, the words of a channel, which it registers with CUDA.
//
// CUDA cannot see that a wait for the gate depends on the writes of `ready`, and may schedule the
// wait ahead of them for ever. So every write is followed by an event, and a wait first waits for
// those. Any thread may call it, with the context current.
class StreamSignals {
 public:
  // Borrows `devices` and `context`.
  StreamSignals(std::shared_ptr<const shm::Channel> channel, DeviceContexts& devices,
                const gpu::Context& context);
  // Unregisters the channel once the streams are done with it. The gate must be open by now.
  ~StreamSignals();

  shm::ChannelHeader& header() const { return channel_->header(); }

  // Tells the daemon that the inputs are there, for the operation described at ring `position`.
  void WriteReady(CUstream stream, uint64_t position, uint64_t sequence);
  void WriteCopiedBack(CUstream stream, uint64_t sequence);
  // Has the stream tell the daemon, when it gets here, that it needs the result of `sequence`.
  void WriteAwaited(CUstream stream, uint64_t sequence);
  // Holds the stream's later work until the daemon has completed `sequence`, or the gate opens.
  void WaitForGate(CUstream stream, uint64_t sequence);

 private:
  CUdeviceptr Address(const void* word) const;
  void Write(CUstream stream, const void* word, uint64_t value) const;
  void NoteUse(CUstream stream);

  const std::shared_ptr<const shm::Channel> channel_;
  DeviceContexts& devices_;
  const gpu::Context& context_;
  const gpu::Driver& cu_;
  CUdeviceptr registered_ = 0;  // The channel's device address.

  std::mutex mutex_;
  StreamEvents ready_writes_;
  StreamEvents other_uses_;  // Only to know when the channel can be unregistered.
};

}  // namespace gradbus::client
