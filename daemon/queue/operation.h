#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "daemon/engine/engine.h"
#include "daemon/queue/flight_recorder.h"
#include "daemon/queue/member_table.h"
#include "daemon/queue/remote_link.h"

namespace gradbus::queue {

// A group's current operation. It collects a request from each rank on this node, checks that they
// match, and drives the executor until it can signal their fences. Then it becomes the next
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
  };

  // The operation borrows what these refer to. The group has formed.
  struct Dependencies {
    MemberTable& members;
    FlightRecorder& recorder;
    StagingGeometry staging;
    plan::Tenant tenant;
    engine::GroupExecutor& host;
    engine::GroupExecutor& gpu;
    RemoteLink* link;  // Null unless the group spans nodes. Its executor then runs everything.
    std::function<void(const OpRecord&)> on_success;
  };

  explicit Operation(Dependencies dependencies);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  // Stops the executor, so that nothing touches the ranks' memory afterwards.
  ~Operation() { executor_->Cancel(); }

  // Does what can be done without blocking, and returns whether there was anything. If it throws,
  // the operation has failed and must be destroyed.
  bool Advance(Time now);

  State state() const { return state_; }
  bool has_local_ranks() const { return !local_ranks_.empty(); }
  bool HasRequestOf(int rank) const { return requests_[rank] != nullptr; }
  bool busy() const { return executor_->busy(); }
  bool waits_for_gpu() const { return state_ >= State::kMatched && on_gpu_; }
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
  RankEndpoint& Endpoint(int rank) const { return *deps_.members[rank].endpoint; }
  OpRecord& record() const { return deps_.recorder.current(); }

  bool Step(Time now);
  bool CollectRequests(Time now);
  void AddRequest(int rank, const Request& request, Time now);
  uint64_t ReadySteps(int rank) const;
  void AnswerOffers(Time now);
  bool WatchExchange(Time now);
  bool Execute(Time now);
  void BeginRunning(Time now);
  bool Run(uint64_t ready_steps, Time now);
  void Complete(Time now);
  bool CheckDeadline(Time now);

  const Dependencies deps_;
  std::vector<int> local_ranks_;
  engine::GroupExecutor* executor_;

  State state_ = State::kIdle;
  std::vector<const Request*> requests_;  // By rank. Null until that rank has submitted.
  size_t collected_ = 0;
  int first_rank_ = 0;  // The first to submit, with whom the others are compared.
  bool on_gpu_ = false;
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
