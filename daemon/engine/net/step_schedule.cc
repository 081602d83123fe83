#include "daemon/engine/net/step_schedule.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "kernel/numerics.h"

namespace gradbus::engine::net {
namespace {

using Address = StepProgram::Address;
using Addresses = StepProgram::Addresses;
using KernelCall = StepProgram::KernelCall;
using Region = StepProgram::Region;
using plan::NodeTree;

// Within this many consecutive steps, every root of a small group gets an equal share.
constexpr uint64_t kStepsPerRotation = 4;
// This many shares spread the lowest two levels evenly, which carry 15/16 of the bytes. More would
// only make the messages smaller.
constexpr uint64_t kMaxShares = 16;
constexpr int kMaxLevels = 6;
static_assert(1 << (2 * kMaxLevels) >= kMaxNodesPerGroup && NodeTree::kRadix == 4);
static_assert(4 * kMaxLevels < StepProgram::kMaxRounds);

// Results travel in the reduce type if that is narrower than the output type. But float16 lacks the
// range for the result of a reduction, so float32 takes its place.
DataType ResultType(const OpSpec& spec) {
  const bool widens = IsReducing(spec.kind) && spec.reduce_type == DataType::kFloat16;
  const DataType type = widens ? DataType::kFloat32 : spec.reduce_type;
  return SizeOf(type) < SizeOf(spec.output_type) ? type : spec.output_type;
}

Addresses Skip(Addresses addresses, uint64_t elements, DataType type) {
  for (Address& address : addresses) address.memory += elements * SizeOf(type);
  return addresses;
}

// How values travel up the tree.
struct Format {
  // Returns the format of one rank's values, which may be a node's.
  static Format OfSource(const OpSpec& spec) {
    return {IsReducing(spec.kind) ? spec.reduce_type : ResultType(spec)};
  }
  static Format OfPartial(const OpSpec& spec, DataType type) {
    // Only integers get here as an average.
    return {type, true, spec.reduction == Reduction::kAverage,
            plan::PartialsMayOverflow(spec) ? SizeOf(SumType(spec)) / SizeOf(type) : 0};
  }
  // Returns the format of a subtree's result, which is not rounded.
  static Format OfSubtree(const OpSpec& spec) {
    if (!IsReducing(spec.kind)) return OfSource(spec);
    const bool adds_floats = IsFloat(spec.reduce_type) && Adds(spec.reduction);
    return OfPartial(spec, adds_floats ? SumType(spec) : spec.reduce_type);
  }

  Address Reserve(Region& region, uint64_t count) const {
    const size_t element_bytes = SizeOf(type) + (exact ? sizeof(ExactSum<int>::Low) : 0);
    return StepProgram::Reserve(region, count * element_bytes, growth);
  }

  DataType type = DataType::kFloat32;
  bool partial = false;
  bool exact = false;  // It has the low bits of integer sums too.
  size_t growth = 0;   // That of its trailer, if it may have one.
};

// Some of a tree's leaves.
class Leaves {
 public:
  static Leaves All(size_t count) { return {0, static_cast<int>(count), {}}; }
  static Leaves One(int leaf) { return {leaf, 1, {}}; }
  // Borrows the list, which ascends.
  static Leaves Of(std::span<const int> list) { return {0, static_cast<int>(list.size()), list}; }

  size_t size() const { return size_; }
  int operator[](size_t index) const {
    return list_.empty() ? first_ + static_cast<int>(index) : list_[index];
  }
  bool AnyIn(int begin, int end) const {
    if (list_.empty()) return first_ < end && begin < first_ + size_;
    const auto found = std::ranges::lower_bound(list_, begin);
    return found != list_.end() && *found < end;
  }
  bool AnyIn(const NodeTree::Level& level, int child) const {
    return AnyIn(level.bounds.at(child), level.bounds.at(child + 1));
  }

 private:
  Leaves(int first, int size, std::span<const int> list)
      : first_(first), size_(size), list_(list) {}

  int first_;
  int size_;
  std::span<const int> list_;
};

// A transfer's nodes as the leaves of a tree.
struct Placement {
  std::span<const int> nodes;
  const NodeTree& tree;
  Leaves sources;
  Leaves destinations;
};

// Adds one transfer that spans nodes to a program.
class TransferScheduler {
 public:
  // `whole` is the call that would do it all, but has only this node's addresses.
  TransferScheduler(StepProgram& program, const plan::Topology& topology,
                    const plan::Transfer& transfer, const KernelCall& whole,
                    const Placement& placement, int first_round, bool every_node_combines)
      : program_(program),
        topology_(topology),
        transfer_(transfer),
        whole_(whole),
        spec_(whole.spec),
        at_(placement),
        levels_(static_cast<int>(placement.tree.levels().size())),
        first_round_(first_round),
        every_node_combines_(every_node_combines),
        leaf_(transfer.sources.ranks.count == placement.sources.size() ||
                      plan::NeedsEverySource(spec_)
                  ? Format::OfSource(spec_)
                  : Format::OfPartial(spec_, plan::PartialType(spec_))),
        subtree_(Format::OfSubtree(spec_)) {}

  // Schedules `elements` of the transfer, whose result that leaf makes.
  void AddShare(Range elements, int root) {
    elements_ = elements;
    FindOwnPlace(root);
    KernelCall call = plan::NeedsEverySource(spec_) ? GatherSources(root) : Reduce();
    if (height_ == levels_) return Distribute(std::move(call));
    const NodeTree::Level& level = at_.tree.levels()[height_];
    if (!at_.destinations.AnyIn(level, level.own)) return;
    const Format format = DistributedFormat();
    const Address received =
        format.Reserve(program_.MessageFrom(DistributingRound() - 1, parent_), elements.size());
    Distribute(Reading({received}, format));
  }

 private:
  void FindOwnPlace(int root) {
    height_ = levels_;
    depth_ = 0;
    for (int level = levels_ - 1, above = root; level >= 0; --level) {
      const NodeTree::Level& at = at_.tree.levels()[level];
      const int below = at.PartnerIn(at.own, above);
      if (below == above) continue;
      height_ = level;
      parent_ = at_.nodes[std::exchange(above, below)];
      ++depth_;
    }
  }

  int DistributingRound() const { return first_round_ + levels_ + depth_; }
  // A sum that is to be accumulated stays a partial one until it has reached its rank.
  Format DistributedFormat() const {
    return whole_.accumulates ? subtree_ : Format{ResultType(spec_)};
  }

  // Returns where the result of this node's subtree of that height goes.
  Region& TargetOf(int height) const {
    const int round = first_round_ + height;
    if (every_node_combines_) return program_.MessageTo(round, StepProgram::kDependents);
    return height < height_ ? program_.scratch() : program_.MessageTo(round, parent_);
  }

  // Returns the call that finishes the reduction of `sources`, without its destinations.
  KernelCall Reading(Addresses sources, const Format& format) const {
    return {.spec = plan::CombineSpec(spec_, format.type),
            .count = elements_.size(),
            .sources = std::move(sources),
            .destinations = {},
            .terms = format.partial ? transfer_.sources.ranks.count : 0,
            .reads_trailers = format.growth != 0};
  }

  KernelCall ReadingOwn(Addresses sources) const {
    return {spec_,
            elements_.size(),
            Skip(std::move(sources), elements_.begin, spec_.input_type),
            {},
            whole_.reads_inputs};
  }

  // Has `call` write its result unscaled to each of `regions`, and returns the first address.
  Address AddPartial(int round, KernelCall call, const Format& format,
                     std::span<Region* const> regions) {
    if (!format.exact) call.spec = plan::PartialSpec(call.spec, format.type);
    call.makes_partials = format.partial;
    call.writes_trailers = format.growth != 0;
    for (Region* region : regions) call.destinations.push_back(format.Reserve(*region, call.count));
    const Address first = call.destinations.front();
    program_.Add(round, std::move(call));
    return first;
  }

  // Schedules this node's part of the way up. On the root, it returns the last call.
  KernelCall Reduce() {
    Address own;
    if (!whole_.sources.empty())
      own = AddPartial(first_round_, ReadingOwn(whole_.sources), leaf_, std::array{&TargetOf(0)});
    for (int level = 0; level < height_; ++level) {
      const NodeTree::Level& at = at_.tree.levels()[level];
      const Format& format = level == 0 ? leaf_ : subtree_;
      Addresses sources;
      for (int child = 0; child < at.children; ++child) {
        if (!at_.sources.AnyIn(at, child)) continue;
        const int partner = at_.nodes[at.PartnerIn(child, at_.tree.here())];
        sources.push_back(child == at.own
                              ? own
                              : format.Reserve(program_.MessageFrom(first_round_ + level, partner),
                                               elements_.size()));
      }
      if (level + 1 == levels_) return Reading(std::move(sources), format);
      if (sources.empty()) continue;
      own = AddPartial(first_round_ + level + 1, Reading(std::move(sources), format), subtree_,
                       std::array{&TargetOf(level + 1)});
    }
    return {};
  }

  // Does the same by sending each source straight to the root.
  KernelCall GatherSources(int root) {
    const bool is_root = height_ == levels_;
    Addresses own;
    for (const Address& source : whole_.sources) {
      Region& target =
          is_root ? program_.scratch() : program_.MessageTo(first_round_, at_.nodes[root]);
      own.push_back(AddPartial(first_round_, ReadingOwn({source}), leaf_, std::array{&target}));
    }
    if (!is_root) return {};
    Addresses sources;
    auto next_own = own.begin();
    for (const int rank : transfer_.sources.ranks) {
      const int node = topology_.node_of[rank];
      sources.push_back(
          node == topology_.here
              ? *next_own++
              : leaf_.Reserve(program_.MessageFrom(first_round_, node), elements_.size()));
    }
    return Reading(std::move(sources), leaf_);
  }

  // Returns the messages in which this node passes the result on.
  std::vector<Region*> MessagesDown() const {
    std::vector<Region*> messages;
    for (int level = 0; level < height_ && !every_node_combines_; ++level) {
      const NodeTree::Level& at = at_.tree.levels()[level];
      for (int child = 0; child < at.children; ++child) {
        if (child == at.own || !at_.destinations.AnyIn(at, child)) continue;
        const int partner = at_.nodes[at.PartnerIn(child, at_.tree.here())];
        messages.push_back(&program_.MessageTo(DistributingRound(), partner));
      }
    }
    return messages;
  }

  // Schedules this node's part of the way down. `call` makes the result, or reads it.
  void Distribute(KernelCall call) {
    const int round = DistributingRound();
    std::vector<Region*> regions = MessagesDown();
    const Addresses outputs = Skip(whole_.destinations, elements_.begin, spec_.output_type);
    if (whole_.accumulates) {
      if (depth_ == 0 || !regions.empty()) {
        if (regions.empty()) regions.push_back(&program_.scratch());
        call = Reading({AddPartial(round, std::move(call), subtree_, regions)}, subtree_);
      }
      call.destinations = outputs;
      call.accumulates = true;
      if (!outputs.empty()) program_.Add(round, std::move(call));
      return;
    }

    const Format format = DistributedFormat();
    const bool widens = format.type != spec_.output_type;
    const OpSpec copy = {OpKind::kBroadcast, Reduction::kSum, format.type, format.type,
                         format.type};
    if (depth_ == 0) {
      call.measured = whole_.measured;
      call.portable_stats = every_node_combines_;
      call.saturates = widens && format.type == DataType::kBFloat16;
      call.spec.output_type = format.type;
      if (regions.empty() && (widens || outputs.empty())) regions.push_back(&program_.scratch());
    } else {
      call.spec = copy;
    }
    for (Region* region : regions) call.destinations.push_back(format.Reserve(*region, call.count));
    if (!widens) call.destinations.insert(call.destinations.end(), outputs.begin(), outputs.end());
    KernelCall widen = {copy, call.count, {}, outputs};
    call.bypass_cache = widen.bypass_cache = whole_.bypass_cache;
    widen.spec.output_type = spec_.output_type;
    widen.sources = {depth_ == 0 ? call.destinations.front() : call.sources.front()};
    if (!call.destinations.empty()) program_.Add(round, std::move(call));
    if (widens && !outputs.empty()) program_.Add(round, std::move(widen));
  }

  StepProgram& program_;
  const plan::Topology& topology_;
  const plan::Transfer& transfer_;
  const KernelCall& whole_;
  const OpSpec& spec_;
  const Placement& at_;
  const int levels_;
  const int first_round_;
  const bool every_node_combines_;
  const Format leaf_;
  const Format subtree_;

  // This node's place in the current share. It adds up and serves a subtree of that height, gets
  // the result from that node unless it is the root, and is that many hops from the root.
  Range elements_;
  int height_ = 0;
  int parent_ = 0;
  int depth_ = 0;
};

class StepBuilder {
 public:
  StepBuilder(const Work& work, NodeLists& lists, const StepOptions& options, StepProgram& program)
      : work_(work),
        lists_(lists),
        topology_(lists.topology()),
        options_(options),
        program_(program) {}

  void AddTransfer(const plan::Transfer& transfer) {
    const plan::Ranks& sources = transfer.sources.ranks;
    const plan::Ranks& destinations = transfer.destinations.ranks;
    const OpKind kind = work_.plan->spec().kind;
    const int source = topology_.node_of[sources.first];
    const int destination = topology_.node_of[destinations.first];
    if (options_.every_node_combines) {
      const NodeList& all = lists_.All();
      const Leaves every = Leaves::All(all.nodes.size());
      return Add(transfer, all, IsReducing(kind) ? every : Leaves::One(source), every);
    }
    if (kind == OpKind::kScatter || (sources.count == 1 && destinations.count == 1)) {
      if (source != topology_.here && destination != topology_.here) return;
      if (source == destination) return AddLocal(transfer);
      const NodeTree tree(2, source == topology_.here ? 0 : 1);
      return Add(transfer, {std::array{source, destination}, tree, Leaves::One(0), Leaves::One(1)});
    }
    const NodeList& list = lists_.Of(IsReducing(kind) ? sources : destinations);
    const Leaves every = Leaves::All(list.nodes.size());
    if (!IsReducing(kind)) return Add(transfer, list, Leaves::One(list.IndexOf(source)), every);
    if (destinations.count == 1)
      return Add(transfer, list, every, Leaves::One(list.IndexOf(destination)));
    // Several destinations are on the sources' nodes, unless the sources are all ranks. The leaves
    // are then the nodes' own numbers.
    const std::vector<int>& needing = lists_.Of(destinations).sorted;
    Add(transfer, list, every, needing.size() == every.size() ? every : Leaves::Of(needing));
  }

 private:
  Addresses FindLocal(const plan::Operands& operands, const plan::TensorRange& range) const {
    Addresses addresses;
    for (int index = 0; const int rank : work_.ranks) {
      if (operands.ranks.Holds(rank)) {
        addresses.push_back(
            {work_.plan->Find(*work_.requests[index], rank, operands.side, range, options_.step),
             index});
      }
      ++index;
    }
    return addresses;
  }

  KernelCall WholeOf(const plan::Transfer& transfer) const {
    return {plan::SpecOf(*work_.plan, transfer.stage),
            transfer.range.elements.size(),
            FindLocal(transfer.sources, transfer.range),
            FindLocal(transfer.destinations, transfer.range),
            transfer.reads_inputs(),
            transfer.measured,
            transfer.stage == plan::Stage::kAccumulate,
            transfer.stage != plan::Stage::kAccumulate && BypassesCache(transfer.range.tensor)};
  }

  // An input that was just read is in the cache anyway, and a staging slot is about to be read.
  bool BypassesCache(uint32_t tensor) const {
    return work_.plan->OutgrowsCache() &&
           std::ranges::all_of(work_.requests, [&](const Request* each) {
             const auto& memory = each->memory[tensor];
             return memory.output != nullptr && memory.output != memory.input;
           });
  }

  // A transfer that reads accumulators starts in the last round that may add to them.
  int FirstRoundOf(const plan::Transfer& transfer) const {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): this node is among all.
    return transfer.reads_inputs() ? 0 : 2 * static_cast<int>(lists_.All().tree->levels().size());
  }

  void AddLocal(const plan::Transfer& transfer) {
    program_.Add(FirstRoundOf(transfer) + 1, WholeOf(transfer));
  }

  void Add(const plan::Transfer& transfer, const NodeList& list, Leaves sources,
           Leaves destinations) {
    if (!list.tree) return;
    if (list.nodes.size() == 1) return AddLocal(transfer);
    Add(transfer, {list.nodes, *list.tree, sources, destinations});
  }

  void Add(const plan::Transfer& transfer, const Placement& placement) {
    const KernelCall whole = WholeOf(transfer);
    TransferScheduler scheduler(program_, topology_, transfer, whole, placement,
                                FirstRoundOf(transfer), options_.every_node_combines);
    if (options_.every_node_combines)
      return scheduler.AddShare({0, whole.count}, placement.tree.here());

    // The step is divided into equal shares, which go to the roots in rotation.
    const Leaves roots = ChooseRoots(placement);
    const Steps& steps = work_.plan->steps();
    const Range step = steps.Positions(options_.step);
    const uint64_t offset = transfer.range.position - step.begin;
    const uint64_t rotation = std::min(steps.count(), kStepsPerRotation);
    uint64_t shares = (roots.size() + rotation - 1) / rotation;
    // A root that gathers every source must get little of each.
    if (!plan::NeedsEverySource(whole.spec)) shares = std::min(shares, kMaxShares);
    const uint64_t length = (step.size() + shares - 1) / shares;
    for (uint64_t begin = 0; begin < whole.count;) {
      const uint64_t share = (offset + begin) / length;
      const uint64_t end = std::min(whole.count, ((share + 1) * length) - offset);
      scheduler.AddShare({begin, end},
                         roots[((options_.sequence * shares) + share) % roots.size()]);
      begin = end;
    }
  }

  // Prefers the nodes that have the data or need it, which costs the fewest bytes. But if too many
  // nodes would talk to those at once, all take a share, which uses every link.
  Leaves ChooseRoots(const Placement& placement) const {
    const Leaves preferred =
        IsReducing(work_.plan->spec().kind) ? placement.destinations : placement.sources;
    const size_t levels = placement.tree.levels().size();
    const size_t talkers = std::min(placement.nodes.size(), 1 + ((NodeTree::kRadix - 1) * levels));
    const bool crowded = levels > 2 || talkers > 2 * preferred.size() * options_.busy_owners;
    return crowded ? Leaves::All(placement.nodes.size()) : preferred;
  }

  const Work& work_;
  NodeLists& lists_;
  const plan::Topology& topology_;
  const StepOptions& options_;
  StepProgram& program_;
};

}  // namespace

bool EveryNodeCanCombine(const plan::Plan& plan) {
  // Each shard group of an all-gather has data of its own, which the others must not get.
  return !plan.spec().schedule.accumulates && !plan::NeedsEverySource(plan.spec()) &&
         (plan.spec().kind != OpKind::kAllGather || !plan.HasReplicas());
}

void BuildStep(const Work& work, NodeLists& lists, const StepOptions& options,
               StepProgram& program) {
  program.Clear();
  StepBuilder builder(work, lists, options, program);
  for (const plan::Transfer& transfer :
       plan::TransfersOf(*work.plan, work.plan->steps().Positions(options.step), work.ranks)) {
    builder.AddTransfer(transfer);
  }
  program.Finish();
}

}  // namespace gradbus::engine::net
