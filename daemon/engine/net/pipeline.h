#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "daemon/engine/host/host_engine.h"
#include "daemon/engine/net/link.h"
#include "daemon/engine/net/relay.h"

namespace gradbus::engine::net {

// Takes an operation on host memory through its steps, several at a time, so that the engine's
// threads work on some while the network carries others. Only the event loop calls it.
class Pipeline {
 public:
  // It must outlive the link, whose transfers use its memory.
  explicit Pipeline(HostEngine& engine) : engine_(engine) {}

  // With `interleave`, it takes steps from all over the tensors in turn, so that every node's
  // chunks are in flight together. Staged steps must go in order.
  void Start(const Itinerary& itinerary, const plan::Claim& claim, bool interleave);
  // Returns whether anything moved.
  bool Advance(Link& link, uint64_t ready_steps, OpStats& stats);
  uint64_t finished() const { return finished_; }
  bool busy() const;
  // Returns once no thread has work of it.
  void Cancel();

 private:
  static constexpr uint64_t kDepth = 8;

  // One step in flight.
  class Slot final : public HostEngine::Batch {
   public:
    void Open(Link& link, uint64_t number);
    bool Advance(Link& link, HostEngine& engine);
    bool done() const { return phase_ == Relay::kPhases && sending_ == 0; }
    // A thread has run its phase, or will.
    bool submitted() const { return submitted_; }
    void Cancel(HostEngine& engine);

    bool Run(uint64_t task) override;
    double TrafficOf(uint64_t /*task*/) const override { return relay.TrafficOf(phase_); }

    Relay relay;
    OpStats stats;

   private:
    uint64_t MessageNumber(int phase) const { return (number_ * Relay::kPhases) + phase; }

    uint64_t number_ = 0;
    int phase_ = Relay::kPhases;
    bool submitted_ = false;
    std::atomic<bool> running_ = false;
    std::array<int, Relay::kPhases> receiving_{};
    int sending_ = 0;
  };

  uint64_t StepOf(uint64_t turn) const;

  HostEngine& engine_;
  Itinerary itinerary_;
  uint64_t depth_ = kDepth;
  uint64_t strands_ = 1;
  uint64_t opened_ = 0;
  uint64_t finished_ = 0;
  uint64_t opened_ever_ = 0;
  std::array<Slot, kDepth> slots_;
};

}  // namespace gradbus::engine::net
