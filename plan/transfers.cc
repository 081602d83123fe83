#include "plan/transfers.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace gradbus::plan {
namespace {

// Removes all but the first of equal locations.
std::vector<int> Distinct(std::vector<int> locations) {
  std::unordered_set<int> seen;
  std::erase_if(locations, [&](int location) { return !seen.insert(location).second; });
  return locations;
}

// Calls `visit` with the number of each run of `length` consecutive ranks that has any of `ranks`.
template <class Visitor>
void ForEachRun(std::span<const int> ranks, uint32_t length, Visitor visit) {
  for (uint32_t next = 0; const uint32_t rank : ranks) {
    if (rank / length < next) continue;
    visit(rank / length);
    next = (rank / length) + 1;
  }
}

}  // namespace

std::vector<Transfer> TransfersOf(const Plan& plan, Range positions, std::span<const int> ranks) {
  std::vector<Transfer> transfers;
  while (!positions.empty()) {
    const Piece piece = plan.FirstPiece(positions);
    positions.begin += piece.range.elements.size();
    const auto deliver = [&](const Operands& sources, const Ranks& destinations, bool measured) {
      transfers.push_back(
          {Stage::kDeliver, piece.range, sources, {Side::kOutput, destinations}, measured});
    };
    const Ranks& held = piece.accumulators;
    if (plan.spec().kind == OpKind::kAllGather) {
      const uint32_t size = piece.destinations.count;
      ForEachRun(ranks, size, [&](uint32_t run) {
        deliver({Side::kInput, {piece.sources.first + (run * size), 1}}, {run * size, size},
                run == 0);
      });
    } else if (held.count == 0) {
      if (piece.destinations.count != 0)
        deliver({Side::kInput, piece.sources}, piece.destinations, true);
    } else {
      const uint32_t size = piece.sources.count / held.count;
      ForEachRun(ranks, size, [&](uint32_t run) {
        transfers.push_back({Stage::kAccumulate,
                             piece.range,
                             {Side::kInput, {run * size, size}},
                             {Side::kAccumulator, {held.first + (run * held.stride), 1}}});
      });
      const auto accumulates = [&](int rank) { return held.Holds(rank); };
      if (piece.destinations.count != 0 && std::ranges::any_of(ranks, accumulates))
        deliver({Side::kAccumulator, held}, piece.destinations, true);
    }
  }
  return transfers;
}

OpSpec SpecOf(const Plan& plan, Stage stage) {
  OpSpec spec = plan.spec();
  if (stage == Stage::kAccumulate) return PartialSpec(spec, spec.reduce_type);
  if (spec.schedule.accumulates) spec.input_type = spec.reduce_type;
  if (IsFloat(spec.input_type) && Adds(spec.reduction)) {
    spec.scale = Factor(spec.reduction, spec.scale, plan.world_size());
    spec.reduction = Reduction::kSum;
  }
  return spec;
}

std::vector<int> LocationsOf(const Ranks& ranks, std::span<const int> location_of) {
  std::vector<int> locations;
  for (const int rank : ranks) {
    if (locations.empty() || locations.back() != location_of[rank])
      locations.push_back(location_of[rank]);
  }
  return Distinct(std::move(locations));
}

bool NeedsEverySource(const OpSpec& spec) {
  return IsFloat(spec.reduce_type) && spec.reduction == Reduction::kProduct;
}

DataType PartialType(const OpSpec& spec) {
  const bool narrow = spec.reduce_type == DataType::kFloat16 || IsFloat8(spec.reduce_type);
  const bool widens = narrow && Adds(spec.reduction);
  return widens ? DataType::kFloat32 : spec.reduce_type;
}

bool PartialsMayOverflow(const OpSpec& spec) {
  return IsReducing(spec.kind) && Adds(spec.reduction) && IsFloat(spec.reduce_type) &&
         PartialType(spec) == spec.reduce_type;
}

OpSpec PartialSpec(OpSpec whole, DataType partial_type) {
  whole.output_type = partial_type;
  whole.scale = 1;
  if (Adds(whole.reduction)) whole.reduction = Reduction::kSum;
  return whole;
}

OpSpec CombineSpec(OpSpec whole, DataType partial_type) {
  whole.input_type = whole.reduce_type = partial_type;
  return whole;
}

}  // namespace gradbus::plan
