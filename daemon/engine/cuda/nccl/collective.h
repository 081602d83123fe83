#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/engine/cuda/nccl/bootstrap.h"
#include "daemon/engine/cuda/nccl/buffer_layout.h"
#include "daemon/engine/cuda/nccl/launch_scheduler.h"
#include "daemon/engine/cuda/peer/peer_work.h"

namespace gradbus::engine::cuda {

// Carries a transfer set between its cliques through NCCL. It works in rounds, of which one packs
// and one unpacks while a third is in NCCL:
//
//   pack     in each clique, the ranks are reduced into a block on the lane's GPU
//   call     one NCCL call works in place on the blocks
//   unpack   the result is scaled, rounded and measured, and written to the clique's ranks
//
// Packing and unpacking are PeerWork. Nothing is unpacked until NCCL has reported success. A round
// whose partial sums are large enough to overflow in NCCL is discarded, and repeated at the end by
// gathering its sources. Only the event loop calls it.
class Collective final : public GpuWork {
 public:
  struct Dependencies {
    PeerWork::Dependencies peers;
    CommunicatorPool& communicators;
    LaunchScheduler& scheduler;
    Bootstrap* bootstrap;  // Null unless the group spans nodes.
  };

  // Borrows `set`, whose arithmetic is `spec`. If it is destroyed early, it leaves a NCCL call to
  // finish by itself.
  Collective(const Dependencies& dependencies, const OpSpec& spec, const TransferSet& set);

  bool Advance(OpStats& stats) override;

 private:
  // One of the set's cliques on this node.
  struct Participant {
    int region = 0;
    std::vector<int> members;
  };
  struct Round {
    enum class State : uint8_t {
      kPlanned,
      kPacking,
      kPacked,
      kInNccl,
      kCalled,
      kFolding,
      kUnpacking,
      kDone
    };

    BufferLayout::Round layout;
    State state = State::kPlanned;
    std::list<PeerWork> works;  // One for each participant, while it has any.
    std::deque<OpStats> work_stats;
    OpStats stats;
    bool large_partials = false;
    std::optional<TreeReduction> overflow_report;
    size_t spacing = 1;  // Only every so-manyth of the gathered partial results is left to fold.
    Time called;
  };

  const GpuOperation& operation() const { return deps_.peers.operation; }
  bool SpansNodes() const { return participants_.size() != devices_.size(); }
  bool ChecksOverflow() const;
  // Returns whether the communicator is connected.
  bool Connect();
  // Takes a round as far as it can go without overtaking `earlier`, which may be null.
  void AdvanceRound(Round& round, const Round* earlier);
  bool TryAllocate(Round& round);
  void Pack(Round& round) const;
  void FinishPacking(Round& round, const OpStats& seen) const;
  bool TryCall(Round& round);
  bool TryFinishCall(const Round& round);
  // Returns whether NCCL's sums could overflow, or nothing until all nodes have said.
  static std::optional<bool> MayOverflow(Round& round);
  void FoldOrUnpack(Round& round) const;
  std::vector<GpuPiece> Folds(const Round& round, size_t participant) const;
  std::vector<GpuPiece> Unpacking(const Round& round, size_t participant) const;
  Operand OperandAt(const Round& round, size_t participant, uint64_t offset) const;
  void StartWork(Round& round, const OpSpec& spec, std::vector<GpuPiece> pieces,
                 const Participant* packer) const;
  // Returns what the round's works have seen, once all are done.
  static std::optional<OpStats> PollWorks(Round& round);

  const Dependencies deps_;
  const OpSpec spec_;
  const TransferSet& set_;
  const Time created_ = Clock::now();
  Devices devices_;  // By region, with nulls for other nodes'.
  std::vector<Participant> participants_;
  BufferLayout layout_;
  std::shared_ptr<Communicator> communicator_;
  std::optional<PeerScheduler::Entry> admission_;  // None if other nodes could wait for it.
  std::optional<LaunchScheduler::Reservation> reservation_;
  std::deque<Round> rounds_;
  std::vector<BufferLayout::PackedRange> discarded_;
};

}  // namespace gradbus::engine::cuda
