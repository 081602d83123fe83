#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/rank_endpoint.h"
#include "daemon/plan/executor.h"
#include "daemon/plan/plan.h"
#include "daemon/queue/recorder.h"
#include "daemon/queue/roll.h"
#include "daemon/queue/status.h"
#include "daemon/queue/tie.h"

namespace gradbus::queue {

// Hears of each failure that ends somebody's wait or could hide a fault; not of orderly endings.
using FailureObserver = std::function<void(const Error&)>;

// One rank of a group that has formed on another node. Only this node's ranks have a port.
struct Placement {
  JoinRequest join;
  RankEndpoint* port = nullptr;
};

// One generation of a group of ranks. It matches their operations one at a time, in order, and runs
// each on a lane once all agree. The first failure is final: it ends every wait, and the next
// generation is another object.
//
// A group that spans nodes forms at one of them. Each then has a Group that matches its own ranks,
// and runs their operations on a crossing.
//
// Borrows each rank's port from Add() until Remove().
class Group {
 public:
  struct Setting {
    StagingGeometry staging;
    plan::Executors executors;
    plan::Tenant tenant;
    FailureObserver on_failure;
    std::function<void(const OpRecord&)> on_success;
    std::function<void()> wake;
    // Called as it forms, if any rank is far.
    std::function<std::shared_ptr<Tie>(const Roll&)> convene;
  };

  // It follows generation `after`, or 0.
  Group(const JoinRequest& founder, uint32_t after, Setting setting, Time now);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  const std::string& name() const { return name_; }
  const Roll& roll() const { return roll_; }
  bool formed() const { return formed_; }
  bool failed() const { return failure_.has_value(); }
  // It has not failed, here or on another node, and is not about to.
  bool live() const { return !failed() && !deserted_ && !(tie_ && tie_->verdict); }
  Time founded() const { return founded_; }
  // Whether somebody may want to know what became of it.
  bool remarkable() const { return (failed() && !closing_) || recorder_.first_nonfinite(); }
  const Counts& counts() const { return counts_; }
  Time deadline() const { return deadline_; }
  GroupStatus Status(Detail detail) const;

  // Streams and kernels ring no doorbell, so such a group needs its turns unasked.
  bool waits_for_gpu() const { return matched() && lane_ == gpu_lane_.get(); }
  // Whether nothing can happen to it unless a rank or a node acts, or the deadline passes.
  bool waits_for_ranks() const {
    return slice_.empty() && !waits_for_gpu() && (crossing_ == nullptr || !crossing_->busy());
  }
  void SetAsleep(bool asleep) const;

  // Throws if the rank does not fit. While a group forms for the first time nobody can tell who is
  // right, so that fails the group too.
  void Add(const JoinRequest& join, RankEndpoint& port, Time now);
  // Takes the place of Add() where the group has formed on another node.
  void Install(std::span<const Placement> ranks, std::shared_ptr<Tie> tie);
  void Remove(const RankEndpoint& port, const Departure& departure, Time now);
  void WriteOff(const RankSet& ranks) { roll_.WriteOff(ranks); }
  // `cause` continues "rank 2 (pid 7) ...".
  void Abort(const RankEndpoint& port, std::string_view cause, Time now);
  void Fail(const Error& cause, Time now, bool quiet = false);

  // Does what can be done without blocking, and returns whether there was anything.
  bool Advance(Time now);

 private:
  // How far an operation has got with the other nodes.
  enum class Reach : uint8_t { kHere, kAgreeing, kRunning };

  bool matched() const { return arrived_ != 0 && arrived_ == local_.size(); }
  void Form();
  void Open(std::shared_ptr<Tie> tie);
  bool AdvanceOperation(Time now);
  bool CollectRequests(Time now);
  void Admit(int rank, const Request& request, Time now);
  void NoteStreams(Time now);
  bool StartSlice(Time now);
  bool FinishSlice(Time now);
  void Begin();
  void FinishSteps(uint64_t steps, Time now);
  uint64_t ReadySteps(int rank) const;
  RankSet AwaitedHere() const;
  void Complete(Time now);
  void SetDeadline(Time now, Milliseconds timeout);
  void MissDeadline(const RankSet& late, Time now);
  Error Blame(ErrorCode code, int rank, std::string_view cause) const;
  std::optional<Stall> CurrentStall() const;
  std::string DescribePlace() const;

  void Bind(std::shared_ptr<Tie> tie);
  void Untie();
  bool ObeyVerdict(Time now);
  bool AdvanceAcrossNodes(Time now);
  bool InquireAfterDeadline(Time now);

  const std::string name_;
  const Setting setting_;
  const Time founded_;

  Roll roll_;
  bool formed_ = false;
  bool deserted_ = false;   // A rank has gone since. If it is far, its node has yet to say why.
  std::vector<int> local_;  // This node's ranks, once it has formed.
  std::shared_ptr<Tie> tie_;
  plan::Crossing* crossing_ = nullptr;  // The tie's.
  std::unique_ptr<plan::Lane> host_lane_;
  std::unique_ptr<plan::Lane> gpu_lane_;
  Counts counts_;
  Recorder recorder_;

  std::optional<Error> failure_;
  bool closing_ = false;  // The failure is only that a rank left in good order.
  Time failed_at_ = kNever;
  std::optional<Stall> last_stall_;

  // The operation in hand.
  std::vector<const Request*> requests_;  // Null until that rank arrives.
  size_t arrived_ = 0;
  int first_rank_ = 0;  // The first to arrive, whom the others are compared with.
  Time deadline_ = kNever;
  Milliseconds timeout_{};  // The one that set the deadline.
  plan::Plan plan_;
  plan::Lane* lane_ = nullptr;
  uint64_t finished_steps_ = 0;
  Range slice_;  // Empty while the lane is idle.
  Time slice_started_;
  OpStats stats_;
  Reach reach_ = Reach::kHere;
  bool inquiring_ = false;
};

}  // namespace gradbus::queue
