#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/engine/cuda/call_watchdog.h"
#include "daemon/engine/cuda/nccl/bootstrap.h"
#include "daemon/engine/cuda/nccl/collective.h"
#include "daemon/engine/cuda/options.h"
#include "daemon/engine/cuda/single_gpu_work.h"
#include "daemon/engine/sliced_executor.h"

namespace gradbus::engine::cuda {

// Runs one group's operations on GPU memory. If all ranks share a GPU, one kernel does both stages
// of a slice. Otherwise the stages run one after the other, each as the transfer sets of
// multi_gpu_plan.h.
class CudaExecutor final : public SlicedExecutor {
 public:
  // The executor borrows these.
  struct Dependencies {
    const Options& options;
    const Devices& devices;
    CallWatchdog& watchdog;
    CommunicatorPool& communicators;
    LaunchScheduler& scheduler;
  };

  // `bootstrap` is null unless the group spans nodes.
  CudaExecutor(const Dependencies& dependencies, std::unique_ptr<Bootstrap> bootstrap)
      : dependencies_(dependencies), bootstrap_(std::move(bootstrap)) {}

 private:
  struct RunningSet {
    std::vector<int> input_ranks;
    OpStats stats;                  // Kept apart, so that the total does not depend on timing.
    std::unique_ptr<GpuWork> work;  // Null once it is done.
    Devices devices;                // Its GPUs on this node.
  };

  // A slice is by default 256 MiB of each rank. That is long enough to hide the gap between two
  // launches, and short enough for another job to get in. It is fixed, because every node must cut
  // the same slices and the sum of squares depends on them.
  uint64_t MaxSliceSteps() const override { return 1024; }
  void StartSlice(Range steps) override;
  bool TryFinishSlice(OpStats& stats) override;
  void CancelSlice() override;

  // These return null for a GPU on another node.
  Device* Find(int gpu) const {
    return operation_.ranks.IsLocal(gpu) ? dependencies_.devices[gpu % kGpusPerNode] : nullptr;
  }
  Device* DeviceOf(size_t rank) const { return Find(operation_.ranks.gpu_of[rank]); }
  Devices LocalDevices() const;
  RankSet RanksOn(const Device& device) const;
  Error Blame(const RankSet& ranks, const Error& error) const;
  void CheckDevices() const;
  void AddPieces(Range positions, KernelStream& stream) const;
  void StartSet(const TransferSet& set);
  bool AdvanceStages(OpStats& stats);
  [[noreturn]] void ThrowWithRanks(const Error& error) const;

  const Dependencies dependencies_;
  const std::unique_ptr<Bootstrap> bootstrap_;

  // The current slice.
  GpuOperation operation_;
  std::optional<SingleGpuWork> fused_;
  std::vector<std::vector<TransferSet>> stages_;
  size_t stage_ = 0;
  std::deque<RunningSet> running_;  // The sets of that stage.
};

}  // namespace gradbus::engine::cuda
