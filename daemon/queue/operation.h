#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "daemon/engine/engine.h"
#include "daemon/queue/flight_recorder.h"
#include "daemon/queue/member_table.h"
#include "daemon/queue/remote_link.h"

namespace gradbus::queue {

// One of a group's operations. It collects a request from each rank on this node, checks that they
// match, and drives the executor until it can signal their fences. Then it becomes a later
// operation, so that a group allocates nothing as it runs. If all ranks offer to run it in their
// exchange, it lets them, and only watches their progress.
class Operation {
 public:
  enum class State : uint8_t {
    kIdle,        // No rank has submitted it.
    kCollecting,  // Some ranks have.
    kMatched,     // All on this node have, but the inputs of the first step are not ready.
    kAgreeing,    // The executor waits for the other nodes to get as far.
    kRunning,
    kExchanging,  // The ranks run it themselves.
    kDone,        // Only an earlier operation's fence keeps it from signalling its own.
  };

  // The operation borrows what these refer to. The group has formed.
  struct Dependencies {
    MemberTable& members;
    FlightRecorder& recorder;
    StagingGeometry staging;
    plan::Tenant tenant;
    RemoteLink* link;  // Null unless the group spans nodes.
    std::function<void(const OpRecord&)> on_success;
  };
  // By the kind of memory. Across nodes, they are the same.
  struct Executors {
    engine::GroupExecutor& host;
    engine::GroupExecutor& gpu;
  };
  // Where it stands among the group's unfinished operations.
  struct Position {
    size_t ahead = 0;      // How many come before it.
    bool blocked = false;  // It must wait for one of those to write its results.
  };

  // Borrows all that the arguments refer to.
  Operation(const Dependencies& dependencies, Executors executors);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  // Stops the executor, so that nothing touches the ranks' memory afterwards.
  ~Operation() { executor_->Cancel(); }

  // Does what can be done without blocking, and returns whether there was anything. If it throws,
  // the operation has failed and must be destroyed. It keeps a failure to itself, and has no
  // deadline, while others come before it.
  bool Advance(Time now, Position position);

  State state() const { return state_; }
  // Returns how many operations it has been.
  uint64_t completions() const { return completions_; }
  OpKind kind() const { return record().kind; }
  // Whether the next operation may be read and begun.
  bool admits_next() const {
    return !failure_ && (deps_.link != nullptr ? state_ >= State::kAgreeing
                                               : state_ >= State::kRunning && on_gpu_);
  }
  // Returns beside how many of the operations before it it may run.
  size_t overlaps() const { return state_ >= State::kMatched ? overlaps_ : 0; }
  bool written() const {
    return state_ >= State::kRunning && !failure_ && finished_steps_ == plan_.steps().count();
  }
  bool HasRequestOf(size_t local_index) const { return requests_[local_index] != nullptr; }
  bool busy() const { return executor_->busy(); }
  bool waits_for_gpu() const {
    return state_ >= State::kMatched && !failure_ && on_gpu_ && !written();
  }
  // A deadline bounds the wait for ranks. This node's engines finish their work by themselves.
  Time deadline() const { return BusyLocally() ? kNever : deadline_; }
  // Returns when it must be polled again, even if no rank acts.
  Time next_poll() const { return std::min(deadline(), wake_ranks_at_); }
  // Returns the ranks on this node that have yet to submit the operation or hand over its data.
  RankSet LateRanks() const;
  std::optional<Stall> CurrentStall() const;

 private:
  bool BusyLocally() const { return deps_.link == nullptr && busy(); }
  bool WaitsForArrivals() const { return state_ < State::kMatched || state_ == State::kAgreeing; }
  // From here on, an index counts this node's ranks.
  MemberTable::Entry& Member(size_t index) const { return *deps_.members.local()[index]; }
  RankEndpoint& Endpoint(size_t index) const { return *Member(index).endpoint; }
  OpRecord& record() const { return deps_.recorder[number_]; }

  void MoveTo(Position position, Time now);
  bool Step(Time now);
  bool CollectRequests(Time now);
  void AddRequest(size_t index, const Request& request, Time now);
  uint64_t ReadySteps(size_t index) const;
  void AnswerOffers(Time now);
  bool WatchExchange(Time now);
  bool Execute(Time now);
  void BeginRunning(Time now);
  bool Run(uint64_t ready_steps, Time now);
  void Complete(Time now);
  bool CheckDeadline(Time now);

  const Dependencies& deps_;
  const Executors executors_;
  std::vector<int> ranks_;  // This node's.
  engine::GroupExecutor* executor_;

  State state_ = State::kIdle;
  Position position_;
  Time unblocked_;  // No rank counts as having arrived before this.
  std::optional<Error> failure_;
  uint64_t number_ = 0;
  uint64_t completions_ = 0;
  std::vector<const Request*> requests_;  // Null until that rank has submitted.
  size_t collected_ = 0;
  size_t first_ = 0;  // The first to submit, with whom the others are compared.
  bool on_gpu_ = false;
  size_t overlaps_ = 0;
  bool awaited_ = false;  // As in engine::Work.
  plan::Plan plan_;
  uint64_t finished_steps_ = 0;
  uint64_t exchange_progress_ = 0;
  Time wake_ranks_at_ = kNever;
  OpStats stats_;
  Time working_since_ = kNever;  // kNever while the executor has no step to work on.

  Time deadline_ = kNever;
  Milliseconds timeout_{};  // The one that set the deadline.
  bool querying_ = false;   // The deadline has passed, and the other nodes are asked who is late.
};

}  // namespace gradbus::queue
