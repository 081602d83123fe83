#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <vector>

#include "daemon/engine/cuda/gpu_work.h"
#include "daemon/engine/cuda/peer/copy_batch.h"
#include "daemon/engine/cuda/peer/peer_scheduler.h"

namespace gradbus::engine::cuda {

// Runs pieces whose memory lies within one clique, which may be a single GPU. It has as many rounds
// in flight as the copy buffers hold. The event loop starts each phase of a round once it has seen
// the one before end, so nothing on a GPU ever waits for another. Only the event loop calls it.
class PeerWork final : public GpuWork {
 public:
  // With this many rounds in a copy buffer, some are copied while others are reduced.
  static constexpr uint64_t kRoundsPerBuffer = 8;

  // The work borrows these.
  struct Dependencies {
    const Options& options;
    PeerScheduler& scheduler;
    const GpuOperation& operation;
  };
  struct Description {
    PeerMethod method = PeerMethod::kKernel;
    Arithmetic arithmetic;
    std::vector<GpuPiece> pieces;  // With their owners.
    std::vector<int> blamed;       // The clique's members if the sources are inputs, or else none.
    bool may_wait = false;         // Its kernels may wait for a batch while nobody awaits them.
  };

  PeerWork(const Dependencies& dependencies, Description description);

  bool Advance(OpStats& stats) override;

 private:
  enum class Phase : uint8_t { kToOwners, kKernels, kFromOwners, kWithinGpus, kDone };
  // The memory comes first, since destroying the rest waits for all that uses it.
  struct Round {
    std::vector<MemoryPool::Block> buffers;
    PeerProgram program;
    CopyBatch copies;
    std::list<KernelQueue::Job> jobs;
    Phase phase = Phase::kToOwners;
    Time since;  // When the phase began.
    KernelStats stats;
  };

  bool awaited() const;
  bool TryBeginRound();
  void AdvanceRound(Round& round);
  void StartPhase(Round& round);
  bool PollKernels(Round& round);
  static const std::vector<PeerCopy>& CopiesOf(const Round& round);
  void RecordPhase(const Round& round) const;

  const Dependencies deps_;
  const PeerMethod method_;
  const Arithmetic arithmetic_;
  const std::vector<int> blamed_;
  const bool may_wait_;
  const Time created_ = Clock::now();
  PeerScheduler::Entry entry_;
  std::optional<RoundPlanner> planner_;
  std::optional<PeerRound> next_;  // It waits for its turn, or for memory.
  std::deque<Round> rounds_;
};

}  // namespace gradbus::engine::cuda
