#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/engine/cuda/gpu_work.h"
#include "daemon/engine/cuda/nccl/bootstrap.h"
#include "daemon/engine/cuda/nccl/communicator_pool.h"
#include "daemon/engine/cuda/nccl/launch_scheduler.h"

namespace gradbus::engine::cuda {

// Carries a transfer set between its GPUs through NCCL. It works in rounds, each of which takes as
// much as the NCCL buffer holds:
//
//   pack     on each GPU, a kernel reduces that GPU's ranks into the buffer
//   call     one NCCL call works in place on the buffers
//   unpack   a kernel scales, rounds and measures the result, and writes it to that GPU's ranks
//
// NCCL adds what it can. For other reductions and for 16-bit integers it gathers the GPUs' partial
// results instead, and the unpacking kernel reduces them. For floating-point products and averages
// of integers it gathers every source, so the result is that of one GPU. A sum does so too, from
// the first round whose partial sums are large enough to overflow in NCCL.
//
// Nothing is unpacked until NCCL has reported success. Only the event loop calls it.
class Collective final : public GpuWork {
 public:
  struct Dependencies {
    CommunicatorPool& communicators;
    LaunchScheduler& scheduler;
    Bootstrap* bootstrap;  // Null unless the group spans nodes.
    uint64_t buffer_bytes;
  };

  // Borrows `operation` and `set`. `devices` has the set's GPUs, with nulls for other nodes'.
  Collective(const Dependencies& dependencies, const GpuOperation& operation,
             const TransferSet& set, Devices devices);
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  // Waits for its kernels, but leaves a NCCL call to finish by itself.
  ~Collective() override;

  bool Advance(OpStats& stats) override;

 private:
  enum class State : uint8_t { kWaiting, kInNccl, kUnpacking };
  enum class Method : uint8_t { kCopy, kAdd, kGatherPartials, kGatherSources };

  // One GPU of the set.
  struct Participant {
    Device* device = nullptr;  // Null on another node.
    int gpu = 0;
    int region = 0;
    std::vector<int> input_ranks;
    bool running = false;  // Its NCCL stream has kernels of this collective.
  };

  // A range of one transfer, and its place in the buffer.
  struct PackedRange {
    const plan::SplitTransfer* split = nullptr;
    plan::TensorRange range;
    int region = 0;
    uint64_t offset = 0;  // In the region.
    uint64_t stride = 0;  // From one source to the next, where a GPU packs each by itself.
  };

  int RegionOf(int gpu) const;
  bool SpansNodes() const;
  bool ChecksOverflow() const;
  // Sets the method, and the kind of NCCL call and the type that go with it.
  void Use(Method method);
  bool ReserveGpus();
  void EndRound();
  bool PackHasFinished(OpStats& stats);
  // Returns whether NCCL's sums of this round could overflow, or nothing until all nodes have said.
  std::optional<bool> MayOverflow();
  // Takes back the round, and gathers its sources and those of all later rounds.
  void GatherSourcesInstead();
  void PlanRound();
  void Pack(Participant& participant);
  void Unpack(Participant& participant);
  void AppendResults(const Participant& participant, const PackedRange& packed,
                     std::vector<CUdeviceptr>& addresses) const;
  CUdeviceptr Address(const Participant& participant, int region, const PackedRange& packed) const;
  bool KernelsHaveFinished(OpStats& stats, bool read_inputs);

  const Dependencies dependencies_;
  const GpuOperation& operation_;
  const TransferSet& set_;

  const Devices devices_;                  // By region.
  std::vector<Participant> participants_;  // In the order of the first transfer's sources.
  Method method_ = Method::kAdd;
  DataType wire_type_ = DataType::kFloat32;
  uint32_t slots_ = 1;  // The most copies of a range that one GPU packs.
  OpKind kind_ = OpKind::kAllReduce;
  std::vector<std::deque<PackedRange>> backlog_;  // By region.

  State state_ = State::kWaiting;
  std::shared_ptr<Communicator> communicator_;
  std::optional<LaunchScheduler::Reservation> reservation_;
  std::vector<PackedRange> round_;
  NcclCall call_;
  bool packing_ = false;
  OpStats pack_stats_;  // Of this node's partial sums in the round.
  bool large_partials_ = false;
};

}  // namespace gradbus::engine::cuda
