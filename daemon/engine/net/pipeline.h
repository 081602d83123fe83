#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "daemon/engine/host/host_engine.h"
#include "daemon/engine/net/step_schedule.h"
#include "daemon/engine/net/ucx_connections.h"

namespace gradbus::engine::net {

// Takes an operation on host memory through its steps, several at a time, so that the engine's
// threads work on some while the network carries others. Only the event loop calls it.
class Pipeline {
 public:
  // The pipeline must outlive the connections, whose sends and receives use its memory.
  explicit Pipeline(HostEngine& engine) : engine_(engine) {}

  // Borrows `work` and `topology`. With `interleave`, steps are taken from all over the tensors in
  // rotation, so that every node's chunks are in flight together. Staged steps must go in order.
  void Start(const Work& work, const plan::Topology& topology, bool interleave);
  // This and the next two are as in GroupExecutor.
  GroupExecutor::Progress Run(UcxConnections& connections, uint64_t ready_steps, OpStats& stats);
  bool busy() const;
  void Cancel();

 private:
  static constexpr uint64_t kDepth = 8;

  // One step in flight.
  class Slot final : public HostEngine::Batch {
   public:
    void Open(UcxConnections& connections, uint64_t number);
    bool Advance(UcxConnections& connections, HostEngine& engine);
    bool done() const { return round_ == StepSchedule::kRounds && sending_ == 0; }
    // Whether the current round's kernels have been handed to the engine.
    bool submitted() const { return submitted_; }
    void Cancel(HostEngine& engine);

    bool RunTask(uint64_t task) override;
    double TrafficOf(uint64_t /*task*/) const override { return schedule.TrafficOf(round_); }

    StepSchedule schedule;
    OpStats stats;

   private:
    uint64_t MessageNumber(int round) const { return (number_ * StepSchedule::kRounds) + round; }

    uint64_t number_ = 0;
    int round_ = StepSchedule::kRounds;
    bool submitted_ = false;
    std::atomic<bool> running_ = false;
    std::array<int, StepSchedule::kRounds> receiving_{};
    int sending_ = 0;
  };

  uint64_t StepOf(uint64_t sequence) const;

  HostEngine& engine_;
  const Work* work_ = nullptr;
  const plan::Topology* topology_ = nullptr;
  uint64_t depth_ = kDepth;
  uint64_t interleaving_ = 1;  // The number of equal runs that steps are taken from in rotation.
  uint64_t opened_ = 0;
  uint64_t finished_ = 0;
  uint64_t opened_ever_ = 0;
  std::array<Slot, kDepth> slots_;
};

}  // namespace gradbus::engine::net
