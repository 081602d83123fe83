// What the two ways of running transfers on GPUs have in common: within a clique, and through NCCL.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "daemon/engine/cuda/device.h"
#include "daemon/engine/cuda/multi_gpu_plan.h"
#include "daemon/engine/engine.h"

namespace gradbus::engine::cuda {

// Work on one or more GPUs, which the event loop polls until it is done.
class GpuWork {
 public:
  // Waits until none of its kernels and copies touches a client's memory.
  virtual ~GpuWork() = default;

  // Returns whether it is done, and adds what it saw to `stats`. Throws if it failed.
  virtual bool Advance(OpStats& stats) = 0;
};

// Whether transfers with that arithmetic keep their bits.
inline bool OnlyCopies(const OpSpec& spec) {
  return !IsReducing(spec.kind) && spec.input_type == spec.output_type;
}

// An operation on GPU memory, with the means to describe its transfers as pieces.
struct GpuOperation {
  Arithmetic ArithmeticOf(const OpSpec& spec) const {
    return {.input_type = spec.input_type,
            .reduce_type = spec.reduce_type,
            .accumulator_type = work->plan->spec().reduce_type,
            .output_type = spec.output_type,
            .reduction = spec.reduction,
            .factor = spec.scale};
  }

  // Returns null for a GPU on another node.
  Device* Find(int gpu) const {
    return ranks.IsLocal(gpu) ? devices[gpu % kMaxGpusPerNode] : nullptr;
  }

  // Returns the indices in `work` of a local clique's ranks. A kernel names the source of a
  // non-finite value by its place in that list.
  std::vector<int> MembersOf(int clique) const {
    std::vector<int> members;
    for (int index = 0; const int rank : work->ranks) {
      if (ranks.clique_of[rank] == clique) members.push_back(index);
      ++index;
    }
    return members;
  }

  // Adds to `piece` those of `operands` that are among `members`, and returns how many. If they are
  // inputs, it also sets the piece's first source.
  uint32_t Append(const plan::Operands& operands, const plan::TensorRange& range,
                  std::span<const int> members, GpuPiece& piece) const {
    uint32_t added = 0;
    for (uint32_t place = 0; place < members.size(); ++place) {
      const int rank = work->ranks[members[place]];
      if (!operands.ranks.Holds(rank)) continue;
      if (added++ == 0 && operands.side == plan::Side::kInput) piece.first_source = place;
      const std::byte* data =
          work->plan->Find(*work->requests[members[place]], rank, operands.side, range);
      piece.operands.push_back({ranks.gpu_of[rank], std::bit_cast<uint64_t>(data)});
    }
    return added;
  }

  const Work* work = nullptr;
  RankGpus ranks;
  Devices devices;  // This node's, by their numbers in `ranks`.
};

// Returns the operand counts of a kernel that writes the destinations of a transfer in `stage`.
inline OperandCounts CountsOf(plan::Stage stage, uint32_t sources, uint32_t destinations) {
  return stage == plan::Stage::kAccumulate ? OperandCounts{sources, destinations, 0}
                                           : OperandCounts{sources, 0, destinations};
}

}  // namespace gradbus::engine::cuda
