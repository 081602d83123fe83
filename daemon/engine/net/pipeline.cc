#include "daemon/engine/net/pipeline.h"

#include <sched.h>

#include <algorithm>
#include <utility>

namespace gradbus::engine::net {

void Pipeline::Slot::Open(Link& link, uint64_t number) {
  number_ = number;
  phase_ = 0;
  stats = {};
  for (int phase = 0; phase < Relay::kPhases; ++phase) {
    for (int node = 0; node < link.layout().nodes(); ++node) {
      const std::span<std::byte> bytes = relay.Incoming(phase, node);
      if (!bytes.empty()) link.Receive(node, MessageNumber(phase), bytes, receiving_.at(phase));
    }
  }
}

bool Pipeline::Slot::Advance(Link& link, HostEngine& engine) {
  bool moved = false;
  for (; phase_ < Relay::kPhases; ++phase_) {
    if (!submitted_) {
      if (phase_ != 0 && receiving_.at(phase_ - 1) != 0) break;
      if (!relay.HasWork(phase_)) continue;
      moved = submitted_ = true;
      running_.store(true, std::memory_order_relaxed);
      engine.Submit(*this, 1);
    }
    if (running_.load(std::memory_order_acquire)) break;
    moved = true;
    submitted_ = false;
    for (int node = 0; node < link.layout().nodes(); ++node) {
      const std::span<std::byte> bytes = relay.Outgoing(phase_, node);
      if (!bytes.empty()) link.Transmit(node, MessageNumber(phase_), bytes, sending_);
    }
  }
  return moved;
}

bool Pipeline::Slot::Run(uint64_t /*task*/) {
  relay.Run(phase_, stats);
  running_.store(false, std::memory_order_release);
  return true;
}

void Pipeline::Slot::Cancel(HostEngine& engine) {
  if (!std::exchange(submitted_, false) || engine.Withdraw(*this) != 0) return;
  while (running_.load(std::memory_order_acquire)) sched_yield();
}

void Pipeline::Start(const Itinerary& itinerary, const plan::Claim& claim, bool interleave) {
  itinerary_ = itinerary;
  // Fewer steps stay in the cache, and still fill the one link between two nodes.
  depth_ = itinerary.layout->nodes() == 2 ? kDepth / 2 : kDepth;
  strands_ = interleave ? itinerary.layout->nodes() : 1;
  itinerary_.spread = std::min({strands_, depth_, itinerary.plan->steps().count()});
  opened_ = finished_ = 0;
  for (Slot& slot : slots_) slot.claim = claim;
}

uint64_t Pipeline::StepOf(uint64_t turn) const {
  const uint64_t steps = itinerary_.plan->steps().count();
  const uint64_t strand = turn % strands_;
  return (strand * (steps / strands_)) + std::min(strand, steps % strands_) + (turn / strands_);
}

bool Pipeline::Advance(Link& link, uint64_t ready_steps, OpStats& stats) {
  bool moved = false;
  for (uint64_t turn = finished_; turn < std::min(ready_steps, finished_ + depth_); ++turn) {
    Slot& slot = slots_.at(turn % depth_);
    if (turn == opened_) {
      slot.relay.Plan(itinerary_, StepOf(turn), turn);
      ++opened_;
      slot.Open(link, opened_ever_++);
      moved = true;
    }
    moved |= slot.Advance(link, engine_);
    // In order, so that the sum of squares does not depend on timing.
    if (turn == finished_ && slot.done()) {
      stats += slot.stats;
      ++finished_;
      moved = true;
    }
  }
  return moved;
}

bool Pipeline::busy() const { return std::ranges::any_of(slots_, &Slot::submitted); }

void Pipeline::Cancel() {
  for (Slot& slot : slots_) slot.Cancel(engine_);
}

}  // namespace gradbus::engine::net
