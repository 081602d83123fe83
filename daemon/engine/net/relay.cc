#include "daemon/engine/net/relay.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "daemon/engine/host/kernel.h"
#include "daemon/engine/numerics.h"

namespace gradbus::engine::net {
namespace {

constexpr size_t kScratch = 0;
constexpr size_t kCacheLine = 64;
// So many consecutive steps go through all owners between them.
constexpr uint64_t kStepsPerRotation = 4;

bool Contains(std::span<const int> nodes, int node) {
  return std::ranges::find(nodes, node) != nodes.end();
}

// Results travel in the reduce type if that is the narrower.
DataType ResultType(const OpSpec& spec) {
  return SizeOf(spec.reduce_type) < SizeOf(spec.output_type) ? spec.reduce_type : spec.output_type;
}

DataType PartialType(const OpSpec& spec) {
  return IsReducing(spec.kind) ? spec.reduce_type : ResultType(spec);
}

template <class Operands>
Operands From(Operands operands, uint64_t element, DataType type) {
  for (auto& operand : operands) operand.memory += element * SizeOf(type);
  return operands;
}

}  // namespace

void Relay::Plan(const Itinerary& itinerary, uint64_t step, uint64_t turn) {
  itinerary_ = itinerary;
  nodes_ = itinerary.layout->nodes();
  here_ = itinerary.layout->here;
  step_ = step;
  turn_ = turn;
  for (auto& passes : passes_) passes.clear();
  regions_.assign(RegionOf(kPhases, 0, false), {});
  const plan::Plan& plan = *itinerary.plan;
  plan.ForEachPiece(plan.steps().Positions(step),
                    [&](const plan::Piece& piece) { PlanPiece(piece); });

  size_t end = 0;
  for (Region& region : regions_) {
    region.start = end;
    end += (region.size + kCacheLine - 1) / kCacheLine * kCacheLine;
  }
  if (arena_.size() < end) arena_.resize(end);
}

std::vector<int> Relay::NodesOf(plan::Ranks ranks) const {
  std::vector<int> nodes;
  RankSet seen;
  for (const int rank : ranks) {
    const int node = itinerary_.layout->node_of[rank];
    if (!seen[node]) nodes.push_back(node);
    seen.set(node);
  }
  return nodes;
}

void Relay::PlanPiece(const plan::Piece& piece) {
  const plan::Plan& plan = *itinerary_.plan;
  const auto find = [&](plan::Ranks holders, plan::Side side) {
    Operands operands;
    for (const int rank : holders) {
      const Request* request = itinerary_.ranks[rank];
      if (request != nullptr)
        operands.push_back({plan.Find(*request, rank, side, piece, step_), rank});
    }
    return operands;
  };
  const auto move = [&](const OpSpec& spec, plan::Ranks from, plan::Side from_side, plan::Ranks to,
                        plan::Side to_side, int first_phase) {
    const bool accumulates = to_side == plan::Side::kAccumulator;
    PlanMove({{spec, piece.elements.size(), find(from, from_side), find(to, to_side),
               from_side == plan::Side::kInput, piece.measured && !accumulates, accumulates},
              NodesOf(from),
              NodesOf(to),
              first_phase,
              piece.position - plan.steps().Positions(step_).begin});
  };

  OpSpec last = plan.spec();
  if (IsFloat(last.input_type) && Adds(last.reduction)) {
    last.scale = Factor(last.reduction, last.scale, plan.world_size());
    last.reduction = Reduction::kSum;
  }
  if (piece.accumulators.count == 0) {
    return move(last, piece.sources, plan::Side::kInput, piece.destinations, plan::Side::kOutput,
                0);
  }
  OpSpec first = plan.spec();
  first.output_type = first.reduce_type;
  uint32_t index = 0;
  for (const uint32_t rank : piece.accumulators) {
    move(first, piece.SourcesOf(index++), plan::Side::kInput, {rank, 1}, plan::Side::kAccumulator,
         0);
  }
  if (piece.destinations.count == 0) return;
  last.input_type = last.reduce_type;
  move(last, piece.accumulators, plan::Side::kAccumulator, piece.destinations, plan::Side::kOutput,
       1);
}

void Relay::PlanMove(const Move& move) {
  const Range whole = {0, move.pass.count};
  if (itinerary_.redundant) {
    std::vector<int> everyone(nodes_);
    std::ranges::generate(everyone, [node = 0]() mutable { return node++; });
    return PlanLeg(move, whole, move.pass.measures ? everyone : move.destination_nodes);
  }
  std::vector<int> involved = move.destination_nodes;
  for (const int node : move.source_nodes) {
    if (!Contains(move.destination_nodes, node)) involved.push_back(node);
  }
  if (!Contains(involved, here_)) return;
  if (involved.size() == 1) return passes_.at(move.first_phase + 1).push_back(move.pass);

  const std::vector<int> owners = OwnersOf(move, involved);
  const Steps& steps = itinerary_.plan->steps();
  const uint64_t rotation = std::min(steps.count(), kStepsPerRotation);
  const uint64_t parts = (owners.size() + rotation - 1) / rotation;
  const uint64_t length = (steps.Positions(step_).size() + parts - 1) / parts;
  for (uint64_t begin = 0; begin < whole.end;) {
    const uint64_t part = (move.offset + begin) / length;
    const uint64_t end = std::min(whole.end, ((part + 1) * length) - move.offset);
    PlanLeg(move, {begin, end}, {&owners[((turn_ * parts) + part) % owners.size()], 1});
    begin = end;
  }
}

// Those that have the data or need it, which costs the fewest bytes. But if too many would be
// talking to them at once, all take a share, which doubles the bytes and uses every link.
std::vector<int> Relay::OwnersOf(const Move& move, const std::vector<int>& involved) const {
  const std::vector<int>& natural =
      IsReducing(move.pass.spec.kind) ? move.destination_nodes : move.source_nodes;
  const bool crowded = involved.size() > size_t{2} * itinerary_.spread * natural.size();
  return crowded && !move.pass.accumulates ? involved : natural;
}

// Returns every node's partial result, if this node is an owner.
Relay::Operands Relay::Pack(const Move& move, Range elements, std::span<const int> owners) {
  const OpSpec& spec = move.pass.spec;
  const size_t bytes = elements.size() * SizeOf(PartialType(spec));
  Operand own;
  if (Contains(move.source_nodes, here_)) {
    Pass pass = {spec,
                 elements.size(),
                 From(move.pass.sources, elements.begin, spec.input_type),
                 {},
                 move.pass.blames};
    pass.spec.output_type = PartialType(spec);
    pass.spec.scale = 1;
    if (Adds(spec.reduction)) pass.spec.reduction = Reduction::kSum;
    for (const int owner : owners) {
      pass.destinations.push_back(
          Reserve(owner == here_ ? kScratch : RegionOf(move.first_phase, owner, true), bytes));
    }
    own = pass.destinations.front();
    passes_.at(move.first_phase).push_back(std::move(pass));
  }
  Operands partials;
  if (!Contains(owners, here_)) return partials;
  for (const int node : move.source_nodes) {
    partials.push_back(node == here_ ? own
                                     : Reserve(RegionOf(move.first_phase, node, false), bytes));
  }
  return partials;
}

void Relay::PlanLeg(const Move& move, Range elements, std::span<const int> owners) {
  const OpSpec& spec = move.pass.spec;
  const int phase = move.first_phase + 1;
  const size_t bytes = elements.size() * SizeOf(ResultType(spec));
  Operands partials = Pack(move, elements, owners);
  if (partials.empty()) {
    if (move.pass.destinations.empty()) return;
    return Widen(phase + 1, move.pass, Reserve(RegionOf(phase, owners[0], false), bytes), elements);
  }

  Pass pass = {spec,  elements.size(),    std::move(partials),  {},
               false, move.pass.measures, move.pass.accumulates};
  pass.spec.input_type = pass.spec.reduce_type = PartialType(spec);
  pass.spec.output_type = ResultType(spec);
  for (const int node : move.destination_nodes) {
    if (!Contains(owners, node))
      pass.destinations.push_back(Reserve(RegionOf(phase, node, true), bytes));
  }
  const bool widens = ResultType(spec) != spec.output_type;
  if (!widens) {
    const Operands outputs = From(move.pass.destinations, elements.begin, spec.output_type);
    pass.destinations.insert(pass.destinations.end(), outputs.begin(), outputs.end());
  }
  if (pass.destinations.empty()) pass.destinations.push_back(Reserve(kScratch, bytes));
  const Operand result = pass.destinations.front();
  passes_.at(phase).push_back(std::move(pass));
  if (widens && !move.pass.destinations.empty()) Widen(phase, move.pass, result, elements);
}

// Copies a result to this node's ranks.
void Relay::Widen(int phase, const Pass& whole, Operand from, Range elements) {
  const DataType type = ResultType(whole.spec);
  passes_.at(phase).push_back(
      {{OpKind::kBroadcast, Reduction::kSum, type, type, whole.spec.output_type},
       elements.size(),
       {from},
       From(whole.destinations, elements.begin, whole.spec.output_type)});
}

Relay::Operand Relay::Reserve(size_t region, size_t bytes) {
  return {nullptr, 0, region, std::exchange(regions_[region].size, regions_[region].size + bytes)};
}

double Relay::TrafficOf(int phase) const {
  double bytes = 0;
  for (const Pass& pass : passes_.at(phase)) {
    bytes += static_cast<double>(pass.count) *
             ((pass.sources.size() * SizeOf(pass.spec.input_type)) +
              (pass.destinations.size() * SizeOf(pass.spec.output_type)));
  }
  return bytes;
}

void Relay::Run(int phase, OpStats& stats) {
  // A destination for each rank and each node.
  std::array<std::byte*, size_t{2} * kMaxWorldSize> sources;
  std::array<std::byte*, size_t{2} * kMaxWorldSize> destinations;
  const auto address = [this](const Operand& operand) {
    return operand.memory != nullptr ? operand.memory
                                     : Bytes(operand.region).data() + operand.offset;
  };
  for (const Pass& pass : passes_.at(phase)) {
    std::ranges::transform(pass.sources, sources.begin(), address);
    std::ranges::transform(pass.destinations, destinations.begin(), address);
    OpStats seen;
    RunKernel({pass.spec,
               {sources.data(), pass.sources.size()},
               {destinations.data(), pass.destinations.size()},
               0,
               pass.count,
               pass.accumulates,
               itinerary_.plan->world_size()},
              seen);
    if (pass.measures) stats += {seen.sum_of_squares, seen.nonfinite_count, {}};
    if (!pass.blames) continue;
    for (size_t source = 0; source < pass.sources.size(); ++source) {
      if (seen.nonfinite_ranks[source]) stats.nonfinite_ranks.set(pass.sources[source].rank);
    }
  }
}

}  // namespace gradbus::engine::net
