#include "daemon/engine/host/step.h"

#include <algorithm>
#include <array>

#include "base/limits.h"
#include "kernel/kernel.h"
#include "plan/transfers.h"

namespace gradbus::engine {
namespace {

// A piece with both stages runs this many elements at a time. The deliver stage then finds the
// accumulators in the cache, and the two stages together cost one pass over memory.
constexpr uint64_t kFusedElements = 4096;

// Runs the transfers of one piece. It looks up each rank's addresses once, and moves them forward.
class PieceRunner {
 public:
  PieceRunner(const Work& work, uint64_t step, const plan::Piece& piece, bool outgrows_cache)
      : plan_(*work.plan), piece_(piece), bypass_cache_(outgrows_cache) {
    const auto find = [&](int rank, plan::Side side) {
      return plan_.Find(*work.requests[rank], rank, side, piece.range, step);
    };
    for (size_t i = 0; const int rank : piece.sources)
      inputs_[i++] = find(rank, plan::Side::kInput);
    for (size_t i = 0; const int rank : piece.accumulators)
      accumulators_[i++] = find(rank, plan::Side::kAccumulator);
    const OpSpec& spec = plan_.spec();
    const bool copies = !IsReducing(spec.kind) && spec.input_type == spec.output_type;
    for (const int rank : piece.destinations) {
      std::byte* output = find(rank, plan::Side::kOutput);
      const uint32_t own = rank - piece.sources.first;
      const bool in_place = own < piece.sources.count && inputs_[own] == output;
      if (in_place && copies) continue;
      // What was just read is in the cache anyway, and a staging slot is about to be read.
      bypass_cache_ &=
          !in_place && work.requests[rank]->memory[piece.range.tensor].output != nullptr;
      outputs_[output_count_++] = output;
    }
  }

  void Run(OpStats& stats) {
    const OpSpec& spec = plan_.spec();
    const bool both_stages = piece_.accumulators.count != 0 && piece_.destinations.count != 0;
    for (uint64_t left = piece_.range.elements.size();;) {
      const uint64_t count = both_stages ? std::min(left, kFusedElements) : left;
      plan::ForEachTransfer(piece_, [&](const plan::Transfer& each) { Run(each, count, stats); });
      left -= count;
      if (left == 0) return;
      for (std::byte*& input : Addresses({plan::Side::kInput, piece_.sources}))
        input += count * SizeOf(spec.input_type);
      for (std::byte*& held : Addresses({plan::Side::kAccumulator, piece_.accumulators}))
        held += count * SizeOf(spec.reduce_type);
      for (std::byte*& output : Addresses({plan::Side::kOutput, piece_.destinations}))
        output += count * SizeOf(spec.output_type);
    }
  }

 private:
  std::span<std::byte*> Addresses(const plan::Operands& operands) {
    const auto& [side, ranks] = operands;
    if (side == plan::Side::kOutput) return {outputs_.data(), output_count_};
    if (side == plan::Side::kInput)
      return {&inputs_[ranks.first - piece_.sources.first], ranks.count};
    const plan::Ranks& all = piece_.accumulators;
    return {&accumulators_[(ranks.first - all.first) / all.stride], ranks.count};
  }

  void Run(const plan::Transfer& transfer, uint64_t count, OpStats& stats) {
    const bool accumulates = transfer.stage == plan::Stage::kAccumulate;
    const LocalRankSet blamed = stats.nonfinite_ranks;
    OpStats unmeasured;
    RunKernel({.spec = plan::SpecOf(plan_, transfer.stage),
               .sources = Addresses(transfer.sources),
               .destinations = Addresses(transfer.destinations),
               .first_source_rank =
                   transfer.reads_inputs() ? static_cast<int>(transfer.sources.ranks.first) : 0,
               .count = count,
               .accumulates = accumulates,
               .bypass_cache = bypass_cache_ && !accumulates},
              transfer.measured ? stats : unmeasured);
    stats.nonfinite_ranks |= unmeasured.nonfinite_ranks;
    if (!transfer.reads_inputs()) stats.nonfinite_ranks = blamed;
  }

  const plan::Plan& plan_;
  const plan::Piece& piece_;
  std::array<std::byte*, kMaxRanksPerNode> inputs_;
  std::array<std::byte*, kMaxRanksPerNode> accumulators_;
  std::array<std::byte*, kMaxRanksPerNode> outputs_;
  size_t output_count_ = 0;  // An output that would be copied onto itself is left out.
  bool bypass_cache_;
};

}  // namespace

OpStats RunStep(const Work& work, uint64_t step, Range positions) {
  OpStats stats;
  const bool outgrows_cache = work.plan->OutgrowsCache();
  work.plan->ForEachPiece(positions, [&](const plan::Piece& piece) {
    PieceRunner(work, step, piece, outgrows_cache).Run(stats);
  });
  return stats;
}

}  // namespace gradbus::engine
