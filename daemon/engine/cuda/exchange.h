#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "base/operation.h"
#include "daemon/engine/cuda/communicator.h"
#include "daemon/engine/cuda/device.h"
#include "daemon/engine/cuda/far_side.h"
#include "daemon/engine/cuda/route.h"
#include "daemon/engine/cuda/switchboard.h"
#include "daemon/engine/cuda/task.h"

namespace gradbus::engine::cuda {

// Carries a leg's moves between its GPUs, in rounds of as much as the exchange memory holds:
//
//   pack     on each GPU, a kernel reduces that GPU's ranks into the exchange memory
//   cross    one call of NCCL
//   unpack   a kernel scales, rounds, measures and delivers to that GPU's ranks
//
// NCCL adds what it can. For min, max and 16-bit integers it gathers the GPUs' partial results
// instead, and unpacking reduces them by gradbus's own rules. Nothing is unpacked until NCCL has
// reported success. Only the event loop calls it.
class Exchange final : public Task {
 public:
  // Borrows `board`, `far` and `leg`. `regions` are the leg's GPUs, with nulls for those on other
  // nodes, which `far` reaches.
  Exchange(Switchboard& board, FarSide* far, Devices regions, uint64_t memory_bytes, const Leg& leg,
           const plan::Claim& claim);
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  // Waits for its kernels, but leaves a collective to finish by itself.
  ~Exchange() override;

  bool Advance(OpStats& stats) override;

 private:
  enum class Phase : uint8_t { kWaiting, kCrossing, kUnpacking };

  // One GPU's part.
  struct Station {
    Device* device = nullptr;  // Null on another node.
    int gpu = 0;
    int region = 0;
    std::vector<int> source_ranks;
    bool running = false;  // Its launcher has a batch of this exchange.
  };

  // What a round carries of a move.
  struct Load {
    const Move* move = nullptr;
    Range elements;
    int region = 0;
    uint64_t offset = 0;  // In the region.
  };

  int RegionOf(int gpu) const;
  bool TakeTurn();
  void PlanRound();
  void Pack(Station& station);
  void Unpack(Station& station);
  CUdeviceptr Address(const Station& station, int region, const Load& load) const;
  bool KernelsHaveFinished(OpStats& stats, bool blame);

  Switchboard& board_;
  FarSide* const far_;
  const uint64_t memory_bytes_;
  const Leg& leg_;
  const plan::Claim claim_;
  const bool reduces_;
  const DataType wire_type_;
  const bool gathers_partials_;

  const Devices devices_;          // By region.
  std::vector<Station> stations_;  // In the order of the first move's sources.
  OpKind kind_ = OpKind::kAllReduce;
  std::vector<std::deque<Load>> backlog_;  // By region.

  Phase phase_ = Phase::kWaiting;
  std::shared_ptr<Communicator> communicator_;
  std::optional<Switchboard::Turn> turn_;
  std::vector<Load> round_;
  Collective collective_;
};

}  // namespace gradbus::engine::cuda
