#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "daemon/engine/cuda/call_watchdog.h"
#include "daemon/engine/cuda/device.h"
#include "daemon/engine/cuda/far_side.h"
#include "daemon/engine/cuda/fused_pass.h"
#include "daemon/engine/cuda/options.h"
#include "daemon/engine/cuda/route.h"
#include "daemon/engine/cuda/switchboard.h"
#include "daemon/plan/executor.h"

namespace gradbus::engine::cuda {

// Runs a group's operations on GPU memory, a slice at a time: in one fused pass if all ranks share
// a GPU, and otherwise along a route.
class CudaLane final : public plan::Lane {
 public:
  // Borrows all but `tenant` and `far`, which is null unless the group spans nodes.
  CudaLane(const Devices& devices, Switchboard& board, CallWatchdog& watchdog,
           const Options& options, const plan::Tenant& tenant,
           std::unique_ptr<FarSide> far = nullptr)
      : devices_(devices),
        board_(board),
        watchdog_(watchdog),
        options_(options),
        far_(std::move(far)),
        claim_{tenant} {}

  // By default 256 MiB of each rank: long enough to hide the gap between two launches, and short
  // enough for another job to get in. It is fixed, since the sum of squares depends on it.
  uint64_t max_slice() const override { return 1024; }
  void Start(const plan::Plan& plan, std::span<const Request* const> ranks, Range steps) override;
  bool TryFinish(OpStats& stats) override;
  void Cancel() override;

 private:
  struct RunningLeg {
    std::vector<int> source_ranks;
    OpStats stats;               // Apart, so that their sum does not depend on timing.
    std::unique_ptr<Task> task;  // Null once it is done.
    Devices devices;             // This node's.
  };

  // Null on another node.
  Device* Find(int gpu) const {
    return addresses_.IsHere(gpu) ? devices_[gpu % kGpusPerNode] : nullptr;
  }
  Device* DeviceOf(uint64_t rank) const { return Find(addresses_.GpuOf(static_cast<int>(rank))); }
  Devices OwnDevices() const;
  RankSet RanksOn(const Device& device) const;
  std::string Describe(const RankSet& ranks) const {
    return far_ ? far_->layout().Describe(ranks) : DescribeRanks(ranks);
  }
  void CheckDevices() const;
  void AddPieces(Launcher& launcher) const;
  void StartLeg(const Leg& leg);
  bool AdvanceRoute(OpStats& stats);
  [[noreturn]] void Blame(const Error& error) const;

  const Devices& devices_;
  Switchboard& board_;
  CallWatchdog& watchdog_;
  const Options& options_;
  const std::unique_ptr<FarSide> far_;

  plan::Claim claim_;
  Addresses addresses_;
  std::optional<FusedPass> fused_;
  std::vector<Stage> stages_;
  size_t stage_ = 0;
  std::deque<RunningLeg> legs_;  // Of that stage.
};

}  // namespace gradbus::engine::cuda
