#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "daemon/engine/cuda/kernel_queue.h"
#include "daemon/engine/cuda/memory_pool.h"
#include "daemon/engine/cuda/multi_gpu_plan.h"
#include "daemon/engine/cuda/options.h"

namespace gradbus::engine::cuda {

// A GPU that the daemon has opened. It stays open. A worker thread makes it; after that only the
// event loop calls it, except where noted.
class Device {
 public:
  // Each kind of copy has a stream, so that none queues behind another kind.
  enum class Copies : uint8_t { kInputs, kResults, kPlain };

  // Borrows `tasks`.
  Device(const gpu::Driver& driver, int ordinal, const Options& options, DriverTasks& tasks);

  // Any thread may call these.
  const gpu::Context& context() const { return context_; }
  const std::string& name() const { return name_; }

  KernelQueue& kernels() { return kernels_; }
  Stream& copy_stream(Copies kind) { return copy_streams_.at(static_cast<size_t>(kind)); }
  MemoryPool& copy_buffer() { return copy_buffer_; }
  CUstream nccl_stream() const { return nccl_stream_.handle(); }
  MemoryPool& nccl_buffer() { return nccl_buffer_; }

  // Why this process can use the GPU no more, as far as is known.
  const std::optional<Error>& fault() const { return fault_; }
  // Checks whether the GPU has failed, and sets fault(). Call it after any error.
  void Diagnose();

  uint64_t mapped_buffers = 0;
  uint64_t mapped_bytes = 0;

  // PeerAccess sets these on worker threads. The first says, by ordinal, with which GPUs this one
  // has peer access both ways.
  std::array<std::atomic<bool>, kMaxGpusPerNode> peers{};
  std::atomic<bool> peers_reach_imports = true;  // They can address all its clients' memory too.

 private:
  const gpu::Context context_;
  std::string name_;
  // These five streams stay within the eight hardware queues that PrepareForCuda() asks for.
  KernelQueue kernels_;
  std::array<Stream, 3> copy_streams_;
  Stream nccl_stream_;
  MemoryPool copy_buffer_;
  MemoryPool nccl_buffer_;
  std::optional<Error> fault_;
};

// The open GPUs by number; null for the others.
using Devices = std::vector<Device*>;

}  // namespace gradbus::engine::cuda
