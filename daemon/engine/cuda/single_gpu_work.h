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
  // `fill` adds the pieces. Borrows `device` and `input_ranks`.
  SingleGpuWork(Device& device, const plan::Tenant& tenant, const Arithmetic& arithmetic,
                std::span<const int> input_ranks, std::function<void(KernelStream&)> fill)
      : device_(device),
        tenant_(tenant),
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
    if (seen) AddStats(*seen, input_ranks_, stats);
    return seen.has_value();
  }

 private:
  Device& device_;
  const plan::Tenant tenant_;
  const Arithmetic arithmetic_;
  const std::span<const int> input_ranks_;
  const std::function<void(KernelStream&)> fill_;
  KernelStream* stream_ = nullptr;
};

}  // namespace gradbus::engine::cuda
