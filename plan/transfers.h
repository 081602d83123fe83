// Lowers pieces into transfers, which is what every engine executes. The rules that make the
// engines agree to the bit are all here: what is added to what, in which type, and when it is
// scaled.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/limits.h"
#include "plan/plan.h"

namespace gradbus::plan {

// The two halves of an operation. An element's accumulate stage, if it has one, comes first.
enum class Stage : uint8_t {
  kAccumulate,  // Adds inputs to what an accumulator holds.
  kDeliver,     // Reduces or copies inputs or accumulators, scales the result and writes outputs.
};

// The same buffer of several ranks.
struct Operands {
  Side side = Side::kInput;
  Ranks ranks;
};

// A range of elements that is reduced over the sources, in their order, and then written or added
// to every destination.
struct Transfer {
  // Whether the sources are inputs. Only those can be blamed for a non-finite value, since no rank
  // has just handed in what an accumulator holds.
  bool reads_inputs() const { return sources.side == Side::kInput; }

  Stage stage = Stage::kDeliver;
  TensorRange range;
  Operands sources;
  Operands destinations;
  bool measured = false;  // Whether the result counts in the statistics.
};

// Calls `visit` with the transfers of `piece`: one for each accumulator, which takes an equal run
// of the sources, and then one that delivers the result, unless the operation only accumulates.
template <class Visitor>
void ForEachTransfer(const Piece& piece, Visitor visit) {
  Operands sources = {Side::kInput, piece.sources};
  if (piece.accumulators.count != 0) {
    sources.ranks.count /= piece.accumulators.count;
    for (const uint32_t rank : piece.accumulators) {
      visit(Transfer{Stage::kAccumulate, piece.range, sources, {Side::kAccumulator, {rank, 1}}});
      sources.ranks.first += sources.ranks.count;
    }
    sources = {Side::kAccumulator, piece.accumulators};
  }
  if (piece.destinations.count == 0) return;
  visit(Transfer{
      Stage::kDeliver, piece.range, sources, {Side::kOutput, piece.destinations}, piece.measured});
}

// Returns the transfers of `positions` in which any of `ranks`, which ascend, is a source or a
// destination. It takes no longer in a larger group. A scatter's transfers are all returned.
std::vector<Transfer> TransfersOf(const Plan& plan, Range positions, std::span<const int> ranks);

// Returns the arithmetic of the plan's transfers in `stage`. A floating-point average becomes a
// scaled sum, because it divides by the number of ranks and not by the number of sources.
OpSpec SpecOf(const Plan& plan, Stage stage);

// A transfer may be split among locations, which are nodes or cliques of GPUs. Each then reduces
// its own ranks to a partial result, and those are combined. Where that would change the result,
// the locations exchange the sources themselves.

// Lists each location of `ranks` once, in the order of its lowest rank.
std::vector<int> LocationsOf(const Ranks& ranks, std::span<const int> location_of);

// Whether the result depends so much on the grouping that a split transfer must exchange its
// sources. That is so of a floating-point product, since a part of it may overflow or vanish.
bool NeedsEverySource(const OpSpec& spec);

// Returns the type of the partial results of a reduction. A sum of float16 or float8 would soon
// overflow in that type, and so is kept in float32.
DataType PartialType(const OpSpec& spec);

// Whether partial results can overflow that type although the whole result fits.
bool PartialsMayOverflow(const OpSpec& spec);

// No group's partial sums overflow float32 when they are added, if each is smaller than this.
inline constexpr double kLargePartial = 0x1p127 / kMaxWorldSize;

// Given the arithmetic of a whole transfer, these return that of its two halves when it is split:
// making a partial result of `partial_type`, and combining those. Only the second half scales.
OpSpec PartialSpec(OpSpec whole, DataType partial_type);
OpSpec CombineSpec(OpSpec whole, DataType partial_type);

}  // namespace gradbus::plan
