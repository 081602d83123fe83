#include "daemon/engine/net/pipeline.h"

#include <sched.h>

#include <algorithm>
#include <utility>

namespace gradbus::engine::net {

void Pipeline::Slot::Open(UcxConnections& connections, uint64_t number) {
  number_ = number;
  round_ = 0;
  stats = {};
  for (int round = 0; round < StepSchedule::kRounds; ++round) {
    for (int node = 0; node < connections.topology().nodes(); ++node) {
      const std::span<std::byte> bytes = schedule.Incoming(round, node);
      if (!bytes.empty())
        connections.ReceiveData(node, MessageNumber(round), bytes, receiving_.at(round));
    }
  }
}

bool Pipeline::Slot::Advance(UcxConnections& connections, HostEngine& engine) {
  bool advanced = false;
  for (; round_ < StepSchedule::kRounds; ++round_) {
    if (!submitted_) {
      if (round_ != 0 && receiving_.at(round_ - 1) != 0) break;
      if (!schedule.HasKernels(round_)) continue;
      advanced = submitted_ = true;
      running_.store(true, std::memory_order_relaxed);
      engine.Submit(*this, 1);
    }
    if (running_.load(std::memory_order_acquire)) break;
    advanced = true;
    submitted_ = false;
    for (int node = 0; node < connections.topology().nodes(); ++node) {
      const std::span<std::byte> bytes = schedule.Outgoing(round_, node);
      if (!bytes.empty()) connections.SendData(node, MessageNumber(round_), bytes, sending_);
    }
  }
  return advanced;
}

bool Pipeline::Slot::RunTask(uint64_t /*task*/) {
  schedule.Run(round_, stats);
  running_.store(false, std::memory_order_release);
  return true;
}

void Pipeline::Slot::Cancel(HostEngine& engine) {
  if (!std::exchange(submitted_, false) || engine.Withdraw(*this) != 0) return;
  while (running_.load(std::memory_order_acquire)) sched_yield();
}

void Pipeline::Start(const Work& work, const plan::Topology& topology, bool interleave) {
  work_ = &work;
  topology_ = &topology;
  // Fewer steps stay in the cache, and still fill the one link between two nodes.
  depth_ = topology.nodes() == 2 ? kDepth / 2 : kDepth;
  interleaving_ = interleave ? topology.nodes() : 1;
  opened_ = finished_ = 0;
  const NumaTopology::Nodes nodes = engine_.NodesFor(work);
  for (Slot& slot : slots_) {
    slot.priority = work.priority();
    slot.nodes = nodes;
  }
}

uint64_t Pipeline::StepOf(uint64_t sequence) const {
  const uint64_t steps = work_->plan->steps().count();
  const uint64_t run = sequence % interleaving_;
  return (run * (steps / interleaving_)) + std::min(run, steps % interleaving_) +
         (sequence / interleaving_);
}

GroupExecutor::Progress Pipeline::Run(UcxConnections& connections, uint64_t ready_steps,
                                      OpStats& stats) {
  const uint64_t steps = work_->plan->steps().count();
  const auto busy_owners = static_cast<uint32_t>(std::min({interleaving_, depth_, steps}));
  bool advanced = false;
  for (uint64_t sequence = finished_; sequence < std::min(ready_steps, finished_ + depth_);
       ++sequence) {
    Slot& slot = slots_.at(sequence % depth_);
    if (sequence == opened_) {
      slot.schedule.Build(*work_, *topology_, {StepOf(sequence), sequence, busy_owners});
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
