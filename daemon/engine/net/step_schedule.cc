#include "daemon/engine/net/step_schedule.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "kernel/kernel.h"
#include "kernel/numerics.h"

namespace gradbus::engine::net {
namespace {

constexpr size_t kScratch = 0;
constexpr size_t kCacheLine = 64;
// Within this many consecutive steps, every reducer gets an equal share.
constexpr uint64_t kStepsPerRotation = 4;

bool Contains(std::span<const int> nodes, int node) {
  return std::ranges::find(nodes, node) != nodes.end();
}

// Results travel in the reduce type if that is narrower than the output type. But float16 lacks the
// range for the result of a reduction, so float32 takes its place.
DataType ResultType(const OpSpec& spec) {
  const bool widens = IsReducing(spec.kind) && spec.reduce_type == DataType::kFloat16;
  const DataType type = widens ? DataType::kFloat32 : spec.reduce_type;
  return SizeOf(type) < SizeOf(spec.output_type) ? type : spec.output_type;
}

// A trailer has the type in which sums are added.
DataType TrailerType(const OpSpec& spec) {
  return spec.reduce_type == DataType::kFloat64 ? DataType::kFloat64 : DataType::kFloat32;
}

// Returns whether the partial sums that a kernel has just made need a trailer. Large ones in
// bfloat16 do, since their rounding could decide whether the result is finite. It makes them
// infinite, so that the reducer looks them up.
bool MarkLargePartials(const KernelArgs& args, const OpStats& seen) {
  constexpr double kLarge = plan::kLargePartial;
  if (args.spec.output_type != DataType::kBFloat16) return seen.nonfinite_count != 0;
  if (seen.sum_of_squares < kLarge * kLarge) return false;
  constexpr auto kInfinity = Narrow<BFloat16>(INFINITY);
  for (std::byte* partials : args.destinations) {
    for (size_t at = 0; at < args.count * sizeof(BFloat16); at += sizeof(BFloat16)) {
      BFloat16 partial{};
      std::memcpy(&partial, partials + at, sizeof(partial));
      if (std::fabs(Widen(partial)) >= kLarge)
        std::memcpy(partials + at, &kInfinity, sizeof(kInfinity));
    }
  }
  return true;
}

template <class Addresses>
Addresses Skip(Addresses addresses, uint64_t elements, DataType type) {
  for (auto& address : addresses) address.memory += elements * SizeOf(type);
  return addresses;
}

}  // namespace

void StepSchedule::Build(const Work& work, const plan::Topology& topology, const Options& options) {
  work_ = &work;
  topology_ = &topology;
  options_ = options;
  for (auto& kernels : kernels_) kernels.clear();
  regions_.assign(RegionOf(kRounds, 0, false), {});
  work.plan->ForEachPiece(
      work.plan->steps().Positions(options.step), [&](const plan::Piece& piece) {
        plan::ForEachTransfer(piece,
                              [&](const plan::Transfer& transfer) { AddTransfer(transfer); });
      });

  size_t end = 0;
  for (Region& region : regions_) {
    region.start = end;
    end += (region.capacity() + kCacheLine - 1) / kCacheLine * kCacheLine;
  }
  if (arena_.size() < end) arena_.resize(end);
}

StepSchedule::Addresses StepSchedule::FindLocal(const plan::Operands& operands,
                                                const plan::TensorRange& range) const {
  Addresses addresses;
  for (const int rank : operands.ranks) {
    if (const Request* request = work_->ranks[rank])
      addresses.push_back(
          {work_->plan->Find(*request, rank, operands.side, range, options_.step), rank});
  }
  return addresses;
}

void StepSchedule::AddTransfer(const plan::Transfer& transfer) {
  const uint64_t count = transfer.range.elements.size();
  LocalTransfer local = {plan::Split(transfer, topology_->node_of),
                         {plan::SpecOf(*work_->plan, transfer.stage), count,
                          FindLocal(transfer.sources, transfer.range),
                          FindLocal(transfer.destinations, transfer.range), transfer.reads_inputs(),
                          transfer.measured, transfer.stage == plan::Stage::kAccumulate},
                         transfer.reads_inputs() ? 0 : 1};
  local.sends_sources = local.nodes.sources.size() == transfer.sources.ranks.count ||
                        plan::NeedsEverySource(local.whole.spec);
  if (options_.every_node_combines) {
    std::vector<int> every_node(topology_->nodes());
    std::iota(every_node.begin(), every_node.end(), 0);
    return AddRange(local, {0, count}, transfer.measured ? every_node : local.nodes.destinations);
  }
  const std::vector<int> nodes = local.nodes.Locations();
  if (!Contains(nodes, topology_->here)) return;
  if (nodes.size() == 1) return kernels_.at(local.first_round + 1).push_back(local.whole);

  // The step is divided into equal shares, which go to the reducers in rotation.
  const std::vector<int> reducers = ChooseReducers(local, nodes);
  const Steps& steps = work_->plan->steps();
  const Range step = steps.Positions(options_.step);
  const uint64_t offset = transfer.range.position - step.begin;
  const uint64_t rotation = std::min(steps.count(), kStepsPerRotation);
  const uint64_t shares = (reducers.size() + rotation - 1) / rotation;
  const uint64_t length = (step.size() + shares - 1) / shares;
  for (uint64_t begin = 0; begin < count;) {
    const uint64_t share = (offset + begin) / length;
    const uint64_t end = std::min(count, ((share + 1) * length) - offset);
    const int& reducer = reducers[((options_.sequence * shares) + share) % reducers.size()];
    AddRange(local, {begin, end}, {&reducer, 1});
    begin = end;
  }
}

// Prefers the nodes that have the data or need it, which costs the fewest bytes. But if too many
// nodes would talk to those at once, all take a share, which doubles the bytes and uses every link.
std::vector<int> StepSchedule::ChooseReducers(const LocalTransfer& local,
                                              const std::vector<int>& nodes) const {
  const std::vector<int>& preferred =
      IsReducing(local.whole.spec.kind) ? local.nodes.destinations : local.nodes.sources;
  const bool congested = nodes.size() > size_t{2} * options_.busy_owners * preferred.size();
  return congested && !local.whole.accumulates ? nodes : preferred;
}

StepSchedule::Address StepSchedule::AddPack(int round, KernelCall pack, size_t bytes,
                                            std::span<const int> reducers) {
  for (const int reducer : reducers) {
    const size_t region = reducer == topology_->here ? kScratch : RegionOf(round, reducer, true);
    pack.destinations.push_back(Reserve(region, bytes, pack.may_overflow));
  }
  return kernels_.at(round).emplace_back(std::move(pack)).destinations.front();
}

StepSchedule::KernelCall StepSchedule::PackPartials(const LocalTransfer& local, Range elements,
                                                    std::span<const int> reducers) {
  const int here = topology_->here;
  const OpSpec& spec = local.whole.spec;
  const DataType type = plan::PartialType(spec);
  // Only integers get here as an average, and their exact sums take one more byte.
  const bool exact = spec.reduction == Reduction::kAverage;
  const size_t bytes = elements.size() * (SizeOf(type) + (exact ? 1 : 0));
  const bool may_overflow = plan::PartialsMayOverflow(spec);
  Address own;
  if (Contains(local.nodes.sources, here)) {
    own = AddPack(local.first_round,
                  {.spec = exact ? spec : plan::PartialSpec(spec, type),
                   .count = elements.size(),
                   .sources = Skip(local.whole.sources, elements.begin, spec.input_type),
                   .destinations = {},
                   .reads_inputs = local.whole.reads_inputs,
                   .makes_partials = true,
                   .may_overflow = may_overflow},
                  bytes, reducers);
  }
  KernelCall combine = {.spec = plan::CombineSpec(spec, type),
                        .count = elements.size(),
                        .sources = {},
                        .destinations = {},
                        .terms = local.nodes.transfer.sources.ranks.count,
                        .may_overflow = may_overflow};
  if (!Contains(reducers, here)) return combine;
  for (const int node : local.nodes.sources) {
    combine.sources.push_back(
        node == here ? own
                     : Reserve(RegionOf(local.first_round, node, false), bytes, may_overflow));
  }
  return combine;
}

StepSchedule::KernelCall StepSchedule::PackSources(const LocalTransfer& local, Range elements,
                                                   std::span<const int> reducers) {
  const int here = topology_->here;
  const OpSpec& spec = local.whole.spec;
  const DataType type = IsReducing(spec.kind) ? spec.reduce_type : ResultType(spec);
  const size_t bytes = elements.size() * SizeOf(type);
  const bool combines = Contains(reducers, here);
  KernelCall combine = {plan::CombineSpec(spec, type), elements.size(), {}, {}};
  auto next_source = local.whole.sources.begin();
  for (const int rank : local.nodes.transfer.sources.ranks) {
    const int node = topology_->node_of[rank];
    if (node == here) {
      const Address packed =
          AddPack(local.first_round,
                  {plan::PartialSpec(spec, type),
                   elements.size(),
                   Skip(Addresses{*next_source++}, elements.begin, spec.input_type),
                   {},
                   local.whole.reads_inputs},
                  bytes, reducers);
      if (combines) combine.sources.push_back(packed);
    } else if (combines) {
      combine.sources.push_back(Reserve(RegionOf(local.first_round, node, false), bytes));
    }
  }
  return combine;
}

void StepSchedule::AddRange(const LocalTransfer& local, Range elements,
                            std::span<const int> reducers) {
  const KernelCall& whole = local.whole;
  const OpSpec& spec = whole.spec;
  const int round = local.first_round + 1;
  const size_t bytes = elements.size() * SizeOf(ResultType(spec));
  KernelCall combine = local.sends_sources ? PackSources(local, elements, reducers)
                                           : PackPartials(local, elements, reducers);
  if (combine.sources.empty()) {
    if (whole.destinations.empty()) return;
    return AddCopy(round + 1, whole, Reserve(RegionOf(round, reducers[0], false), bytes), elements);
  }

  const bool widens = ResultType(spec) != spec.output_type;
  combine.measured = whole.measured;
  combine.accumulates = whole.accumulates;
  combine.saturates = widens && ResultType(spec) == DataType::kBFloat16;
  combine.spec.output_type = ResultType(spec);
  for (const int node : local.nodes.destinations) {
    if (!Contains(reducers, node))
      combine.destinations.push_back(Reserve(RegionOf(round, node, true), bytes));
  }
  if (!widens) {
    const Addresses outputs = Skip(whole.destinations, elements.begin, spec.output_type);
    combine.destinations.insert(combine.destinations.end(), outputs.begin(), outputs.end());
  }
  if (combine.destinations.empty()) combine.destinations.push_back(Reserve(kScratch, bytes));
  const Address result = combine.destinations.front();
  kernels_.at(round).push_back(std::move(combine));
  if (widens && !whole.destinations.empty()) AddCopy(round, whole, result, elements);
}

void StepSchedule::AddCopy(int round, const KernelCall& whole, Address result, Range elements) {
  const DataType type = ResultType(whole.spec);
  kernels_.at(round).push_back(
      {{OpKind::kBroadcast, Reduction::kSum, type, type, whole.spec.output_type},
       elements.size(),
       {result},
       Skip(whole.destinations, elements.begin, whole.spec.output_type)});
}

StepSchedule::Address StepSchedule::Reserve(size_t region, size_t bytes, bool may_overflow) {
  const OpSpec& spec = work_->plan->spec();
  if (may_overflow) regions_[region].growth = SizeOf(TrailerType(spec)) / SizeOf(spec.reduce_type);
  return {nullptr, 0, region, std::exchange(regions_[region].size, regions_[region].size + bytes)};
}

double StepSchedule::TrafficOf(int round) const {
  double bytes = 0;
  for (const KernelCall& call : kernels_.at(round)) {
    bytes += static_cast<double>(call.count) *
             ((call.sources.size() * SizeOf(call.spec.input_type)) +
              (call.destinations.size() * SizeOf(call.spec.output_type)));
  }
  return bytes;
}

std::span<std::byte*> StepSchedule::Resolve(const Addresses& addresses,
                                            std::span<std::byte*> storage, bool trailer) {
  std::ranges::transform(addresses, storage.begin(), [&](const Address& address) {
    if (address.memory != nullptr) return address.memory;
    const Region& region = regions_[address.region];
    return arena_.data() + region.start +
           (trailer ? region.size + (address.offset * region.growth) : address.offset);
  });
  return storage.first(addresses.size());
}

void StepSchedule::Run(int round, OpStats& stats) {
  std::array<std::byte*, kMaxWorldSize> sources;
  std::array<std::byte*, kMaxWorldSize> scaled_sources;
  // A call can have a destination for each rank and each node.
  std::array<std::byte*, size_t{2} * kMaxWorldSize> destinations;
  for (const KernelCall& call : kernels_.at(round)) {
    KernelArgs args = {.spec = call.spec,
                       .sources = Resolve(call.sources, sources),
                       .destinations = Resolve(call.destinations, destinations),
                       .count = call.count,
                       .accumulates = call.accumulates,
                       .makes_partials = call.makes_partials,
                       .terms = call.terms,
                       .saturates = call.saturates};
    if (call.may_overflow && !call.makes_partials)
      args.scaled_sources = Resolve(call.sources, scaled_sources, /*trailer=*/true);
    OpStats seen;
    RunKernel(args, seen);
    if (call.may_overflow && call.makes_partials && MarkLargePartials(args, seen)) {
      args.spec.output_type = TrailerType(args.spec);
      args.spec.scale = ScaleDown(1.0);
      args.destinations = Resolve(call.destinations, destinations, /*trailer=*/true);
      RunKernel(args, seen);
      for (const Address& address : call.destinations) regions_[address.region].overflowed = true;
    }
    if (call.measured) stats += {seen.sum_of_squares, seen.nonfinite_count, {}};
    if (!call.reads_inputs) continue;
    for (size_t source = 0; source < call.sources.size(); ++source) {
      if (seen.nonfinite_ranks[source]) stats.nonfinite_ranks.set(call.sources[source].rank);
    }
  }
}

}  // namespace gradbus::engine::net
