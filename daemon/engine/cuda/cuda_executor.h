#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/engine/cuda/call_watchdog.h"
#include "daemon/engine/cuda/nccl/bootstrap.h"
#include "daemon/engine/cuda/nccl/collective.h"
#include "daemon/engine/cuda/options.h"
#include "daemon/engine/cuda/peer/peer_work.h"
#include "daemon/engine/sliced_executor.h"

namespace gradbus::engine::cuda {

// Returns the clique of each of this node's ranks in `work`.
std::vector<int> LocalCliques(const Work& work, const Devices& devices, const Options& options);

// Runs operations on GPU memory. If one GPU can reach all of a piece's accumulators, one kernel
// does both its stages. Otherwise the stages of a slice run one after the other, each as a
// StagePlan.
class CudaExecutor final : public SlicedExecutor {
 public:
  // The executor borrows these.
  struct Dependencies {
    const Options& options;
    const Devices& devices;
    CallWatchdog& watchdog;
    CommunicatorPool& communicators;
    LaunchScheduler& nccl_scheduler;
    PeerScheduler& peer_scheduler;
  };

  // `bootstrap` is null unless the group spans nodes.
  CudaExecutor(const Dependencies& dependencies, std::unique_ptr<Bootstrap> bootstrap)
      : deps_(dependencies), bootstrap_(std::move(bootstrap)) {}

 private:
  struct Running {
    std::unique_ptr<GpuWork> work;  // Null once it is done.
    Devices nccl_devices;           // The GPUs of this node on which it calls NCCL.
    OpStats stats;                  // Kept apart, so that the total does not depend on timing.
  };

  // A slice is by default 256 MiB of each rank. That is long enough to hide the gap between two
  // launches, and short enough for another job to get in. It is fixed, because every node must cut
  // the same slices and the sum of squares depends on them.
  uint64_t MaxSliceSteps() const override { return 1024; }
  void StartSlice(Range steps) override;
  bool TryFinishSlice(OpStats& stats) override;
  void CancelSlice() override;

  void LocateRanks();
  Device* DeviceOf(size_t rank) const { return operation_.Find(operation_.ranks.gpu_of[rank]); }
  Devices LocalDevices() const;
  RankSet RanksOn(const Device& device) const;
  Error Blame(const RankSet& ranks, const Error& error) const;
  void CheckDevices() const;
  [[noreturn]] void ThrowWithRanks(const Error& error) const;

  // Returns the fewest elements that are worth a GPU or a lane of their own.
  uint64_t MinPartElements() const;
  // Returns whether a kernel can do both stages, and if so starts them.
  bool TryStartFused();
  void StartStage(plan::Stage stage);
  // Returns the owners and the method for a clique's pieces.
  PeerWork::Description Describe(const OpSpec& spec, std::vector<GpuPiece> pieces) const;
  void StartInClique(PeerWork::Description description);
  bool AdvanceRunning(OpStats& stats);

  const Dependencies deps_;
  const std::unique_ptr<Bootstrap> bootstrap_;

  // The current slice.
  GpuOperation operation_;
  Range positions_;
  std::deque<plan::Stage> later_stages_;
  StagePlan stage_;
  std::deque<Running> running_;
};

}  // namespace gradbus::engine::cuda
