// How an operation is divided when its ranks are on several GPUs. It is pure arithmetic.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/rank_endpoint.h"
#include "daemon/engine/cuda/launch.h"
#include "daemon/plan/layout.h"
#include "daemon/plan/plan.h"

namespace gradbus::engine::cuda {

// Across nodes, a GPU's number is its node's times this, plus its number there.
inline constexpr int kGpusPerNode = 1 << 15;

// Where a rank holds a move's first element.
struct Place {
  int rank = 0;
  int gpu = 0;
  uint64_t address = 0;
};

// Consecutive elements that go from their sources to every destination.
struct Move {
  uint64_t count = 0;
  std::vector<Place> sources;  // In rank order.
  std::vector<Place> destinations;
  bool measured = true;
};

enum class Role : uint8_t {
  kCopy,        // One source.
  kReduce,      // Every GPU of the leg has a source of every move.
  kAccumulate,  // The same, and the one destination is an accumulator to add to.
};

// The moves among one set of GPUs that one kind of collective can carry.
struct Leg {
  // The fan of a kernel that delivers to so many destinations.
  Fan FanOf(uint32_t sources, uint32_t destinations) const {
    return role == Role::kAccumulate ? Fan{sources, destinations, 0}
                                     : Fan{sources, 0, destinations};
  }
  // Those whose inputs it reads on `gpu`, in order. None if it reads accumulators.
  std::vector<int> SourceRanks(int gpu) const;

  Role role = Role::kCopy;
  Arithmetic arithmetic;
  bool reads_inputs = true;
  std::vector<int> gpus;  // In order.
  bool scatters = false;  // Each move's destinations are on one GPU.
  std::vector<Move> moves;
};

// Legs that may run at the same time.
using Stage = std::vector<Leg>;

Arithmetic ArithmeticOf(const plan::Plan& plan);

// The addresses of a piece's first element. They mean nothing for another node's rank.
struct Addresses {
  int GpuOf(int rank) const {
    return (layout != nullptr ? layout->node_of[rank] * kGpusPerNode : 0) + ranks[rank]->gpu;
  }
  bool IsHere(int gpu) const { return layout == nullptr || gpu / kGpusPerNode == layout->here; }
  uint64_t Input(const plan::Piece& piece, int rank) const;
  uint64_t Accumulator(const plan::Piece& piece, int rank) const;
  uint64_t Output(const plan::Piece& piece, int rank) const;

  const plan::Plan* plan = nullptr;
  std::span<const Request* const> ranks;
  Range positions;                       // Of the slice.
  const plan::Layout* layout = nullptr;  // Null on one node.
};

// One stage, or with accumulators one that adds to them and, on a sync, one that reduces them.
// It leaves out the legs in which this node has no part.
std::vector<Stage> Route(const Addresses& addresses);

}  // namespace gradbus::engine::cuda
