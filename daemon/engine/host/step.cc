#include "daemon/engine/host/step.h"

#include <algorithm>
#include <array>

#include "base/limits.h"
#include "daemon/engine/host/kernel.h"
#include "daemon/engine/numerics.h"

namespace gradbus::engine {
namespace {

// The accumulators of so many elements are still in the cache when the second stage reads them,
// so both stages together are one pass over memory.
constexpr uint64_t kFusedElements = 4096;
// An operation that moves more than this leaves little of its results in the last-level cache.
constexpr double kCachedTraffic = 32 << 20;

// The memory of one piece, which it works through from the front.
class PieceRunner {
 public:
  PieceRunner(const plan::Plan& plan, std::span<const Request* const> ranks, uint64_t step,
              const plan::Piece& piece, bool outgrows_cache)
      : plan_(plan), piece_(piece), streams_(outgrows_cache) {
    const auto find = [&](plan::Ranks holders, plan::Side side, auto* to) {
      for (const int rank : holders) *to++ = plan.Find(*ranks[rank], rank, side, piece, step);
    };
    find(piece.sources, plan::Side::kInput, sources_.data());
    find(piece.accumulators, plan::Side::kAccumulator, accumulators_.data());
    const OpSpec& spec = plan.spec();
    const bool copies = !IsReducing(spec.kind) && spec.input_type == spec.output_type;
    for (const int rank : piece.destinations) {
      std::byte* to = plan.Find(*ranks[rank], rank, plan::Side::kOutput, piece, step);
      const uint32_t own = rank - piece.sources.first;
      const bool in_place = own < piece.sources.count && sources_[own] == to;
      if (in_place && copies) continue;
      // What was just read is in the cache anyway, and a staging slot is about to be read.
      streams_ &= !in_place && ranks[rank]->memory[piece.tensor].output != nullptr;
      destinations_[destination_count_++] = to;
    }
  }

  void Run(OpStats& stats) {
    if (piece_.accumulators.count == 0) {
      OpStats seen;
      RunKernel({.spec = plan_.spec(),
                 .sources = sources(),
                 .destinations = destinations(),
                 .first_source_rank = static_cast<int>(piece_.sources.first),
                 .count = piece_.elements.size(),
                 .streams = streams_},
                piece_.measured ? stats : seen);
      stats.nonfinite_ranks |= seen.nonfinite_ranks;
      return;
    }
    const bool syncs = piece_.destinations.count != 0;
    for (uint64_t left = piece_.elements.size(); left != 0;) {
      const uint64_t count = syncs ? std::min(left, kFusedElements) : left;
      Accumulate(count, stats);
      if (syncs) Deliver(count, stats);
      for (const std::byte*& source : sources()) source += count * SizeOf(plan_.spec().input_type);
      for (std::byte*& held : accumulators()) held += count * SizeOf(plan_.spec().reduce_type);
      for (std::byte*& output : destinations()) output += count * SizeOf(plan_.spec().output_type);
      left -= count;
    }
  }

 private:
  std::span<const std::byte*> sources() { return {sources_.data(), piece_.sources.count}; }
  std::span<std::byte*> accumulators() { return {accumulators_.data(), piece_.accumulators.count}; }
  std::span<std::byte*> destinations() { return {destinations_.data(), destination_count_}; }

  void Accumulate(uint64_t count, OpStats& stats) {
    OpSpec spec = plan_.spec();
    spec.output_type = spec.reduce_type;
    for (uint32_t a = 0; a < piece_.accumulators.count; ++a) {
      const plan::Ranks run = piece_.SourcesOf(a);
      RunKernel({spec, sources().subspan(run.first, run.count), accumulators().subspan(a, 1),
                 static_cast<int>(run.first), count, /*accumulates=*/true},
                stats);
    }
  }

  void Deliver(uint64_t count, OpStats& stats) {
    OpSpec spec = plan_.spec();
    spec.input_type = spec.reduce_type;
    // An average is over the ranks, not over the accumulators.
    spec.scale = Factor(spec.reduction, spec.scale, plan_.world_size());
    spec.reduction = Reduction::kSum;
    // What an accumulator holds, no rank has handed in now.
    const RankSet blamed = stats.nonfinite_ranks;
    RunKernel({.spec = spec,
               .sources = {accumulators_.data(), piece_.accumulators.count},
               .destinations = destinations(),
               .count = count,
               .streams = streams_},
              stats);
    stats.nonfinite_ranks = blamed;
  }

  const plan::Plan& plan_;
  const plan::Piece& piece_;
  std::array<const std::byte*, kMaxWorldSize> sources_;
  std::array<std::byte*, kMaxWorldSize> accumulators_;
  std::array<std::byte*, kMaxWorldSize> destinations_;
  size_t destination_count_ = 0;  // A copy onto itself is left out.
  bool streams_;
};

}  // namespace

OpStats RunStep(const plan::Plan& plan, std::span<const Request* const> ranks, uint64_t step,
                Range positions) {
  OpStats stats;
  const bool outgrows_cache = plan.TrafficOf(plan.total_elements()) > kCachedTraffic;
  plan.ForEachPiece(positions, [&](const plan::Piece& piece) {
    PieceRunner(plan, ranks, step, piece, outgrows_cache).Run(stats);
  });
  return stats;
}

}  // namespace gradbus::engine
