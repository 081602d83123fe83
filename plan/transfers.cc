#include "plan/transfers.h"

#include <algorithm>

namespace gradbus::plan {
namespace {

void AddOnce(std::vector<int>& locations, int location) {
  // Searching from the back is quick, since neighbouring ranks tend to share a location.
  if (std::ranges::find(locations.rbegin(), locations.rend(), location) == locations.rend())
    locations.push_back(location);
}

}  // namespace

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

std::vector<int> SplitTransfer::Locations() const {
  std::vector<int> locations = destinations;
  for (const int source : sources) AddOnce(locations, source);
  return locations;
}

SplitTransfer Split(const Transfer& transfer, std::span<const int> location_of) {
  SplitTransfer split = {transfer, {}, {}};
  for (const int rank : transfer.sources.ranks) AddOnce(split.sources, location_of[rank]);
  for (const int rank : transfer.destinations.ranks) AddOnce(split.destinations, location_of[rank]);
  return split;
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
