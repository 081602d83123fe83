#include "daemon/engine/net/pipeline.h"

#include <sched.h>

#include <algorithm>
#include <set>
#include <utility>

namespace gradbus::engine::net {
namespace {

// This many steps are in flight for each level of the tree, since each adds two trips.
constexpr uint64_t kStepsPerLevel = 8;
constexpr uint64_t kMaxStepsInFlight = 32;

}  // namespace

void Pipeline::Slot::Open(GroupConnections& connections, uint64_t number) {
  number_ = number;
  round_ = 0;
  stats = {};
  for (int round = 0; round < program.rounds(); ++round) {
    for (const auto& [node, region] : program.incoming(round)) {
      connections.ReceiveData(node, MessageNumber(round), program.RoomOf(region),
                              receiving_.at(round));
    }
  }
}

bool Pipeline::Slot::Advance(GroupConnections& connections, HostEngine& engine) {
  bool advanced = false;
  for (; round_ < program.rounds(); ++round_) {
    if (!submitted_) {
      if (round_ != 0 && receiving_.at(round_ - 1) != 0) break;
      if (!program.HasKernels(round_)) continue;
      advanced = submitted_ = true;
      running_.store(true, std::memory_order_relaxed);
      engine.Submit(*this, 1);
    }
    if (running_.load(std::memory_order_acquire)) break;
    advanced = true;
    submitted_ = false;
    for (const auto& [node, region] : program.outgoing(round_))
      connections.SendData(node, MessageNumber(round_), program.BytesOf(region), sending_);
  }
  return advanced;
}

bool Pipeline::Slot::RunTask(uint64_t /*task*/) {
  program.Run(round_, stats);
  running_.store(false, std::memory_order_release);
  return true;
}

void Pipeline::Slot::Cancel(HostEngine& engine) {
  if (!std::exchange(submitted_, false) || engine.Withdraw(*this) != 0) return;
  while (running_.load(std::memory_order_acquire)) sched_yield();
}

void Pipeline::Start(const Work& work, bool in_order) {
  work_ = &work;
  const NodeList& all = lists_.All();
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): this node is among all.
  uint64_t depth = std::min(kMaxStepsInFlight, kStepsPerLevel * all.tree->levels().size());
  // Fewer steps stay in the cache, and still fill the one link between two nodes.
  if (all.nodes.size() == 2) depth /= 2;
  while (slots_.size() < depth) slots_.emplace_back();
  const OpKind kind = work.plan->spec().kind;
  const bool chunked = kind != OpKind::kAllReduce && kind != OpKind::kBroadcast;
  interleaving_ = chunked && !in_order ? lists_.Of({0, work.plan->shard_size()}).nodes.size() : 1;
  opened_ = finished_ = 0;
  const NumaTopology::Nodes nodes = engine_.NodesFor(work);
  for (Slot& slot : slots_) {
    slot.priority = work.priority();
    slot.nodes = nodes;
  }
}

uint32_t Pipeline::CountOwners(uint64_t sequence) const {
  const plan::Plan& plan = *work_->plan;
  std::set<int> owners;
  for (uint64_t at = sequence; at < std::min(plan.steps().count(), sequence + kStepsPerLevel);
       ++at) {
    // A step may hold many chunks, so a few of its elements are looked at.
    const Range positions = plan.steps().Positions(StepOf(at));
    for (uint64_t part = 0; part < kStepsPerLevel; ++part) {
      const plan::Piece piece = plan.FirstPiece(
          {positions.begin + (part * positions.size() / kStepsPerLevel), positions.end});
      plan::Ranks ranks = piece.destinations.count != 0 ? piece.destinations : piece.accumulators;
      if (!IsReducing(plan.spec().kind)) ranks = piece.sources;
      owners.insert(lists_.topology().node_of[ranks.first]);
    }
  }
  return owners.size();
}

uint64_t Pipeline::StepOf(uint64_t sequence) const {
  const uint64_t steps = work_->plan->steps().count();
  const uint64_t run = sequence % interleaving_;
  return (run * (steps / interleaving_)) + std::min(run, steps % interleaving_) +
         (sequence / interleaving_);
}

GroupExecutor::Progress Pipeline::Run(GroupConnections& connections, uint64_t ready_steps,
                                      OpStats& stats) {
  const uint64_t steps = work_->plan->steps().count();
  bool advanced = false;
  for (uint64_t sequence = finished_; sequence < std::min(ready_steps, finished_ + slots_.size());
       ++sequence) {
    Slot& slot = slots_[sequence % slots_.size()];
    if (sequence == opened_) {
      if (sequence % kStepsPerLevel == 0) busy_owners_ = CountOwners(sequence);
      BuildStep(*work_, lists_, {StepOf(sequence), sequence, busy_owners_}, slot.program);
      ++opened_;
      slot.Open(connections, opened_ever_++);
      advanced = true;
    }
    advanced |= slot.Advance(connections, engine_);
    // Steps finish in order, so that the sum of squares does not depend on timing.
    if (sequence == finished_ && slot.done()) {
      stats += slot.stats;
      ++finished_;
      advanced = true;
    }
  }
  return {advanced, finished_, finished_ == steps};
}

bool Pipeline::busy() const { return std::ranges::any_of(slots_, &Slot::submitted); }

void Pipeline::Cancel() {
  for (Slot& slot : slots_) slot.Cancel(engine_);
}

}  // namespace gradbus::engine::net
