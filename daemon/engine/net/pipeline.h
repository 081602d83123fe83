#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>

#include "daemon/engine/host/host_engine.h"
#include "daemon/engine/net/group_connections.h"
#include "daemon/engine/net/step_schedule.h"

namespace gradbus::engine::net {

// Takes an operation on host memory through its steps, several at a time, so that the engine's
// threads work on some while the network carries others. Only the event loop calls it.
class Pipeline {
 public:
  // Borrows both. The pipeline must outlive the connections, whose sends and receives use its
  // memory.
  Pipeline(HostEngine& engine, NodeLists& lists) : engine_(engine), lists_(lists) {}

  // Borrows `work`. Unless its steps must go `in_order`, as staged ones must, they are taken from
  // all over the tensors in rotation, so that several nodes' chunks are in flight together.
  void Start(const Work& work, bool in_order);
  // This and the next two are as in GroupExecutor.
  GroupExecutor::Progress Run(GroupConnections& connections, uint64_t ready_steps, OpStats& stats);
  bool busy() const;
  void Cancel();

 private:
  // One step in flight.
  class Slot final : public HostEngine::Batch {
   public:
    void Open(GroupConnections& connections, uint64_t number);
    bool Advance(GroupConnections& connections, HostEngine& engine);
    bool done() const { return round_ == program.rounds() && sending_ == 0; }
    // Whether the current round's kernels have been handed to the engine.
    bool submitted() const { return submitted_; }
    void Cancel(HostEngine& engine);

    bool RunTask(uint64_t task) override;
    double TrafficOf(uint64_t /*task*/) const override { return program.TrafficOf(round_); }

    StepProgram program;
    OpStats stats;

   private:
    uint64_t MessageNumber(int round) const { return (number_ * StepProgram::kMaxRounds) + round; }

    uint64_t number_ = 0;
    int round_ = 0;
    bool submitted_ = false;
    std::atomic<bool> running_ = false;
    std::array<int, StepProgram::kMaxRounds> receiving_{};
    int sending_ = 0;
  };

  uint64_t StepOf(uint64_t sequence) const;
  // Returns StepOptions::busy_owners for the steps that start with this one.
  uint32_t CountOwners(uint64_t sequence) const;

  HostEngine& engine_;
  NodeLists& lists_;
  const Work* work_ = nullptr;
  uint64_t interleaving_ = 1;  // The number of equal runs that steps are taken from in rotation.
  uint32_t busy_owners_ = 1;
  uint64_t opened_ = 0;
  uint64_t finished_ = 0;
  uint64_t opened_ever_ = 0;
  std::deque<Slot> slots_;
};

}  // namespace gradbus::engine::net
