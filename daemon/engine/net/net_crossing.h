#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/engine/net/agreement.h"
#include "daemon/engine/net/link.h"
#include "daemon/engine/net/pipeline.h"
#include "daemon/plan/crossing.h"

namespace gradbus::engine::net {

// What crossings borrow.
struct Means {
  Ucx& ucx;
  HostEngine& host;
  plan::FarExecutor& gpus;
  StagingGeometry staging;
};

// An operation across nodes: the agreement, then the steps on the pipeline or on the GPUs, then an
// exchange of what each node has measured. A small one is all done in the agreement's messages.
class NetCrossing : public plan::Crossing {
 public:
  NetCrossing(const Means& means, const plan::Layout& layout, const plan::Path& path);

  Link& link() { return link_; }

  std::string Card() const override;
  void Connect(const std::vector<std::string>& cards) override;
  void Serve(Owner owner) override;
  void Start(const plan::Plan& plan, std::span<const Request* const> ranks,
             std::span<Time> arrivals) override;
  bool Agree() override;
  Progress Run(uint64_t ready_steps, OpStats& stats) override;
  void Cancel() override;
  bool busy() const override { return pipeline_.busy(); }
  RankSet Absent() const override { return agreement_ ? agreement_->Absent() : RankSet(); }
  void Inquire() override;
  std::optional<RankSet> Answer() override;

 private:
  enum class Way : uint8_t { kEmpty, kSmall, kPipeline, kGpus };

  void CheckHealth() const;
  Way ChooseWay() const;
  void Announce(Agreement& agreement);
  void FinishSmall(const Agreement& agreement);
  void StartGpus(const Agreement& agreement);
  bool AdvanceGpus();
  bool ExchangeTallies(OpStats& stats);
  void UpdateWatch() { link_.Watch(plan_ != nullptr || inquiring_); }

  const Means means_;
  Pipeline pipeline_;
  Link link_;
  std::unique_ptr<plan::Lane> gpu_lane_;
  Owner owner_;
  bool connected_ = false;
  bool same_kernels_ = true;  // On every node, so that each would measure the same sum of squares.
  std::optional<Error> refusal_;
  uint64_t finished_ = 0;
  uint64_t inquiries_ = 0;
  bool inquiring_ = false;

  // The operation in hand.
  const plan::Plan* plan_ = nullptr;
  std::span<const Request* const> ranks_;
  std::optional<Agreement> agreement_;
  bool announced_ = false;
  Way way_ = Way::kEmpty;
  Relay small_;
  std::vector<Request> far_requests_;
  std::vector<const Request*> all_requests_;
  Range slice_;  // On the GPUs.
  OpStats own_stats_;
  bool tallied_ = false;
};

}  // namespace gradbus::engine::net
