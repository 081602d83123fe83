#pragma once

#include <functional>
#include <optional>
#include <span>
#include <utility>

#include "daemon/engine/cuda/task.h"

namespace gradbus::engine::cuda {

// One batch of kernels on one GPU, as soon as it is its turn there.
class FusedPass final : public Task {
 public:
  // `fill` adds the segments. Borrows `device` and `source_ranks`.
  FusedPass(Device& device, const plan::Tenant& tenant, const Arithmetic& arithmetic,
            std::span<const int> source_ranks, std::function<void(Launcher&)> fill)
      : device_(device),
        tenant_(tenant),
        arithmetic_(arithmetic),
        source_ranks_(source_ranks),
        fill_(std::move(fill)) {
    device_.Enter(tenant_);
  }
  FusedPass(const FusedPass&) = delete;
  FusedPass& operator=(const FusedPass&) = delete;

  ~FusedPass() override {
    device_.Leave(tenant_);
    if (launcher_ == nullptr) return;
    launcher_->Drain();
    device_.Return(launcher_);
  }

  bool Advance(OpStats& stats) override {
    if (launcher_ == nullptr) {
      launcher_ = device_.Borrow(tenant_);
      if (launcher_ == nullptr) return false;
      launcher_->Begin(arithmetic_);
      fill_(*launcher_);
      launcher_->End();
      device_.Charge(tenant_, launcher_->traffic());
    }
    const std::optional<Tally> tally = launcher_->TryFinish();
    if (tally) Count(*tally, source_ranks_, stats);
    return tally.has_value();
  }

 private:
  Device& device_;
  const plan::Tenant tenant_;
  const Arithmetic arithmetic_;
  const std::span<const int> source_ranks_;
  const std::function<void(Launcher&)> fill_;
  Launcher* launcher_ = nullptr;
};

}  // namespace gradbus::engine::cuda
