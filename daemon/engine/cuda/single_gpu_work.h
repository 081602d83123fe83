#pragma once

#include <functional>
#include <optional>
#include <span>
#include <utility>

#include "daemon/engine/cuda/gpu_work.h"

namespace gradbus::engine::cuda {

// Runs one batch of kernels on one GPU, as soon as the GPU can lend its tenant a stream.
class SingleGpuWork final : public GpuWork {
 public:
  // `fill` adds the pieces. Borrows `device`, `work` and `input_ranks`.
  SingleGpuWork(Device& device, const Work& work, const Arithmetic& arithmetic,
                std::span<const int> input_ranks, std::function<void(KernelStream&)> fill)
      : device_(device),
        work_(work),
        tenant_(work.tenant),
        arithmetic_(arithmetic),
        input_ranks_(input_ranks),
        fill_(std::move(fill)) {
    device_.Enter(tenant_);
  }
  SingleGpuWork(const SingleGpuWork&) = delete;
  SingleGpuWork& operator=(const SingleGpuWork&) = delete;

  ~SingleGpuWork() override {
    device_.Leave(tenant_);
    if (stream_ == nullptr) return;
    stream_->Drain();
    device_.Return(stream_);
  }

  bool Advance(OpStats& stats) override {
    if (stream_ == nullptr) {
      stream_ = device_.Borrow(tenant_);
      if (stream_ == nullptr) return false;
      stream_->Begin(arithmetic_);
      fill_(*stream_);
      stream_->End();
      device_.Charge(tenant_, stream_->traffic());
    }
    const std::optional<KernelStats> seen = stream_->TryFinish();
    if (seen) AddStats(*seen, work_, input_ranks_, stats);
    return seen.has_value();
  }

 private:
  Device& device_;
  const Work& work_;
  const plan::Tenant tenant_;
  const Arithmetic arithmetic_;
  const std::span<const int> input_ranks_;
  const std::function<void(KernelStream&)> fill_;
  KernelStream* stream_ = nullptr;
};

}  // namespace gradbus::engine::cuda
