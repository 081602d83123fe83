#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/rank_endpoint.h"
#include "daemon/plan/layout.h"
#include "daemon/plan/plan.h"

namespace gradbus::engine::net {

// One operation, as every node sees it.
struct Itinerary {
  const plan::Plan* plan = nullptr;
  std::span<const Request* const> ranks;  // Null for other nodes' ranks.
  const plan::Layout* layout = nullptr;
  // Every node gets every partial result and finishes the sum itself. That takes one message.
  bool redundant = false;
  // Over how many nodes the chunks of the steps that are in flight together are spread.
  uint32_t spread = 1;
};

// One node's share of one step: a few phases of passes over memory, with at most one message to
// and from each node after each phase. Every node works out the same plan.
//
//   pack      each node reduces its own ranks to a partial result, and sends it to an owner
//   combine   the owner adds the partial results in the order of the nodes, and sends the result
//   deliver   the other nodes that need it copy it to their ranks
//
// Accumulators take a pack and a combine of their own first. Phase 0 writes no rank's memory, and
// messages never touch any.
class Relay {
 public:
  static constexpr int kPhases = 4;

  // `turn` counts the steps in the order in which they are taken; owners change with it.
  void Plan(const Itinerary& itinerary, uint64_t step, uint64_t turn);

  bool HasWork(int phase) const { return !passes_.at(phase).empty(); }
  double TrafficOf(int phase) const;
  // Needs the messages of the phase before. Any one thread may call it.
  void Run(int phase, OpStats& stats);
  std::span<std::byte> Outgoing(int phase, int node) { return Bytes(RegionOf(phase, node, true)); }
  std::span<std::byte> Incoming(int phase, int node) { return Bytes(RegionOf(phase, node, false)); }

 private:
  // A place in a rank's memory or, if that is null, in a region of the arena.
  struct Operand {
    std::byte* memory = nullptr;
    int rank = 0;
    size_t region = 0;
    size_t offset = 0;
  };
  using Operands = std::vector<Operand>;
  struct Pass {
    OpSpec spec;
    uint64_t count = 0;
    Operands sources;
    Operands destinations;
    bool blames = false;  // Its sources are inputs.
    bool measures = false;
    bool accumulates = false;
  };
  // Consecutive elements that go from their sources to every destination.
  struct Move {
    Pass pass;  // How one node would do it, with the operands of this node's ranks.
    std::vector<int> source_nodes;
    std::vector<int> destination_nodes;
    int first_phase = 0;
    uint64_t offset = 0;  // In the step.
  };
  struct Region {
    size_t start = 0;
    size_t size = 0;
  };

  void PlanPiece(const plan::Piece& piece);
  std::vector<int> NodesOf(plan::Ranks ranks) const;
  void PlanMove(const Move& move);
  std::vector<int> OwnersOf(const Move& move, const std::vector<int>& involved) const;
  // Plans `elements` of the move. Each of `owners` combines them.
  void PlanLeg(const Move& move, Range elements, std::span<const int> owners);
  Operands Pack(const Move& move, Range elements, std::span<const int> owners);
  void Widen(int phase, const Pass& whole, Operand from, Range elements);

  size_t RegionOf(int phase, int node, bool outgoing) const {
    return 1 + (((phase * nodes_) + node) * 2) + (outgoing ? 1 : 0);
  }
  Operand Reserve(size_t region, size_t bytes);
  std::span<std::byte> Bytes(size_t region) {
    return std::span(arena_).subspan(regions_[region].start, regions_[region].size);
  }

  Itinerary itinerary_;
  size_t nodes_ = 0;
  int here_ = 0;
  uint64_t step_ = 0;
  uint64_t turn_ = 0;
  std::array<std::vector<Pass>, kPhases> passes_;
  std::vector<Region> regions_;  // The first is scratch; the others are the messages.
  std::vector<std::byte> arena_;
};

}  // namespace gradbus::engine::net
