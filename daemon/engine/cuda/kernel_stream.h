#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "base/clock.h"
#include "daemon/engine/cuda/kernels/kernel_list.h"
#include "daemon/engine/cuda/kernels/launch.h"
#include "gpu/driver.h"

namespace gradbus::engine::cuda {

// The kernels, loaded on one GPU.
struct Module {
  explicit Module(const gpu::Context& context);

  std::array<CUfunction, kKernels.size()> functions{};
  uint32_t resident_blocks = 0;
};

// A run of elements that is contiguous at each of its addresses, as a kernel takes it.
struct KernelPiece {
  uint64_t count = 0;
  OperandCounts operands;
  std::span<const CUdeviceptr> addresses;
  uint32_t first_source = 0;
  bool measured = false;
};

// A stream of the daemon's, which runs one batch of pieces at a time in as few launches as it
// can. It never waits for anything that a client does. Its stream and its pinned memory last
// as long as the process, since freeing them may block.
class KernelStream {
 public:
  // Borrows `context` and `module`, which must outlive it.
  KernelStream(const gpu::Context& context, const Module& module, Milliseconds timeout);
  KernelStream(const KernelStream&) = delete;
  KernelStream& operator=(const KernelStream&) = delete;
  ~KernelStream() { context_.driver->cuEventDestroy(ended_); }

  CUstream stream() const { return stream_; }
  // Whether a batch has outrun the timeout, and may yet touch its memory.
  bool stalled() const { return stalled_; }
  // Estimates the bytes that the batch reads and writes.
  double traffic() const { return traffic_; }

  // Launches every kernel once, on nothing, and waits for them. A kernel's first launch can wait
  // until the whole GPU is idle, which the event loop must never do.
  void WarmUp();

  // A batch is Begin(), any number of Add(), End(), and then TryFinish() until it returns
  // statistics. These throw if the GPU fails. Drain() ends a batch at any point.
  void Begin(const Arithmetic& arithmetic);
  void Add(const KernelPiece& piece);
  void End();
  std::optional<KernelStats> TryFinish();

  // Returns once no kernel of the batch runs, or the GPU has failed.
  void Drain();

 private:
  enum class State : uint8_t { kIdle, kOpen, kEnded };

  void Flush();
  void LaunchKernel(CUfunction function, uint32_t blocks);

  const gpu::Context& context_;
  const Module& module_;
  const Milliseconds timeout_;
  CUstream stream_ = nullptr;
  CUevent ended_ = nullptr;
  KernelStats* block_stats_ = nullptr;  // Pinned host memory, which the kernels write.

  State state_ = State::kIdle;
  bool stalled_ = false;
  double traffic_ = 0;
  Time deadline_;
  Launch launch_{};
};

}  // namespace gradbus::engine::cuda
