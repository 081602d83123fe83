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
// results instead, and the unpacking kernel reduces them. Nothing is unpacked until NCCL has
// reported success. Only the event loop calls it.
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
  };

  int RegionOf(int gpu) const;
  bool ReserveGpus();
  void PlanRound();
  void Pack(Participant& participant);
  void Unpack(Participant& participant);
  CUdeviceptr Address(const Participant& participant, int region, const PackedRange& packed) const;
  bool KernelsHaveFinished(OpStats& stats, bool read_inputs);

  const Dependencies dependencies_;
  const GpuOperation& operation_;
  const TransferSet& set_;
  const bool reduces_;
  const DataType wire_type_;
  const bool gathers_partials_;

  const Devices devices_;                  // By region.
  std::vector<Participant> participants_;  // In the order of the first transfer's sources.
  OpKind kind_ = OpKind::kAllReduce;
  std::vector<std::deque<PackedRange>> backlog_;  // By region.

  State state_ = State::kWaiting;
  std::shared_ptr<Communicator> communicator_;
  std::optional<LaunchScheduler::Reservation> reservation_;
  std::vector<PackedRange> round_;
  NcclCall call_;
};

}  // namespace gradbus::engine::cuda
