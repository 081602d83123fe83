#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "daemon/engine/cuda/module.h"
#include "daemon/engine/cuda/peer/peer_plan.h"
#include "daemon/engine/cuda/stream.h"

namespace gradbus::engine::cuda {

// Launches one GPU's kernels in batches. Without MPS, each batch makes the GPU switch from the
// trainer's context to the daemon's and back, so kernels that nobody waits for are held until the
// next batch is due. A kernel is queued only once its inputs are in place, and so waits for
// nothing. Only the event loop calls it, except where noted.
class KernelQueue {
 public:
  static constexpr Milliseconds kBatchInterval{10};

  // Some pieces with the same arithmetic, which take as few launches as they can.
  class Job {
   public:
    // Joins the queue, which it borrows.
    Job(KernelQueue& queue, const Arithmetic& arithmetic, std::vector<GpuPiece> pieces);
    Job(const Job&) = delete;
    Job& operator=(const Job&) = delete;
    // Waits until none of its kernels runs, or the GPU has failed.
    ~Job();

    // Returns the statistics once it is done. It launches a batch if it is held and `urgent`, or if
    // one is due. Throws if it has failed.
    const KernelStats* Poll(bool urgent);
    // Returns kNever while it is held.
    Time launched() const { return launched_; }

   private:
    friend class KernelQueue;

    KernelQueue& queue_;
    const Arithmetic arithmetic_;
    const std::vector<GpuPiece> pieces_;
    Time launched_ = kNever;
    std::optional<size_t> slot_;  // It is set while its kernels may run.
    uint32_t blocks_ = 0;         // How many have left statistics in the slot.
    uint64_t mark_ = 0;
    std::optional<Error> failure_;
    KernelStats stats_;
  };

  // Borrows `context`. It launches every kernel once, on nothing, since a kernel's first launch can
  // wait until the whole GPU is idle. So a worker thread must make it.
  KernelQueue(const gpu::Context& context, Milliseconds timeout);

  const Stream& stream() const { return stream_; }

 private:
  // This many jobs can have been launched and not yet polled.
  static constexpr size_t kSlots = 128;

  void LaunchBatch();
  void LaunchJob(Job& job, size_t slot);
  void Add(const GpuPiece& piece);
  void Flush();
  void LaunchKernel(CUfunction function, uint32_t blocks);

  const gpu::Context& context_;
  const Module module_;
  Stream stream_;
  // Pinned host memory, with a slot of one KernelStats for each block. It is never freed.
  KernelStats* block_stats_ = nullptr;
  CUdeviceptr block_stats_address_ = 0;
  std::vector<size_t> free_slots_;
  std::deque<Job*> held_;
  Time next_batch_;
  Launch launch_{};
};

}  // namespace gradbus::engine::cuda
