#pragma once

#include <functional>
#include <utility>

#include "base/rank_endpoint.h"

namespace gradbus::cluster {

// Holds the place in the queue of a rank that is not here. The queue asks it for no operation.
class StandIn final : public RankEndpoint {
 public:
  // `on_refusal` hears if the group fails before it has formed.
  explicit StandIn(std::function<void(const Error&)> on_refusal = nullptr)
      : on_refusal_(std::move(on_refusal)) {}

  void Admit(const RankAssignment& /*seat*/) override { on_refusal_ = nullptr; }
  void Fail(const Error& error) override {
    if (on_refusal_) on_refusal_(error);
  }

  const Request* Next() override { return nullptr; }
  void ExpectLast() override {}
  bool StreamArrived() const override { return false; }
  bool Begin() override { return false; }
  uint64_t StagedSteps() const override { return 0; }
  void FinishSteps(uint64_t /*steps*/) override {}
  void Complete(const OpStats& /*stats*/) override {}
  void SetAsleep(bool /*asleep*/) override {}
  int cpu() const override { return -1; }

 private:
  std::function<void(const Error&)> on_refusal_;
};

}  // namespace gradbus::cluster
