#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "daemon/engine/cuda/gpu_work.h"

namespace gradbus::engine::cuda {

// Copies that depend on none of each other. Each runs on a copy engine of the GPU that it reads.
class CopyBatch {
 public:
  CopyBatch() = default;
  CopyBatch(const CopyBatch&) = delete;
  CopyBatch& operator=(const CopyBatch&) = delete;
  // Waits for the copies, unless their GPU has failed.
  ~CopyBatch();

  // Queues copies, of which those from one GPU are consecutive. These throw if a GPU fails.
  void Start(std::span<const PeerCopy> copies, Device::Copies kind, const GpuOperation& operation);
  bool Poll();

 private:
  struct Pending {
    Stream* stream = nullptr;
    uint64_t mark = 0;
  };

  std::vector<Pending> pending_;
};

}  // namespace gradbus::engine::cuda
