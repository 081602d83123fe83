#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/rank_port.h"
#include "daemon/plan/executor.h"
#include "daemon/plan/plan.h"
#include "daemon/queue/recorder.h"
#include "daemon/queue/roll.h"
#include "daemon/queue/status.h"

namespace gradbus::queue {

// Hears of each failure that ends somebody's wait or could hide a fault; not of orderly endings.
using FailureObserver = std::function<void(const Error&)>;

// One generation of a group of ranks. It matches their operations one at a time, in order, and runs
// each on a lane once all agree. The first failure is final: it ends every wait, and the next
// generation is another object.
//
// Borrows each rank's port from Add() until Remove().
class Group {
 public:
  struct Setting {
    StagingGeometry staging;
    plan::Executors executors;
    plan::Tenant tenant;
    FailureObserver on_failure;
  };

  // It follows generation `after`, or 0.
  Group(const Membership& founder, uint32_t after, Setting setting, Time now);

  const std::string& name() const { return name_; }
  const Roll& roll() const { return roll_; }
  bool formed() const { return formed_; }
  bool failed() const { return failure_.has_value(); }
  // Whether somebody may want to know what became of it.
  bool remarkable() const { return (failed() && !closing_) || recorder_.first_nonfinite(); }
  const Counts& counts() const { return counts_; }
  Time deadline() const { return deadline_; }
  GroupStatus Status(Detail detail) const;

  // Streams and kernels ring no doorbell, so such a group needs its turns unasked.
  bool waits_for_gpu() const { return matched() && lane_ == gpu_lane_.get(); }
  // Whether nothing can happen to it unless a rank acts or the deadline passes.
  bool waits_for_ranks() const { return slice_.empty() && !waits_for_gpu(); }
  void SetAsleep(bool asleep) const;

  // Throws if the rank does not fit. While a group forms for the first time nobody can tell who is
  // right, so that fails the group too.
  void Add(const Membership& membership, RankPort& port, Time now);
  void Remove(const RankPort& port, const Departure& departure, Time now);
  void WriteOff(const RankSet& ranks) { roll_.WriteOff(ranks); }
  // `cause` continues "rank 2 (pid 7) ...".
  void Abort(const RankPort& port, std::string_view cause, Time now);
  void Fail(const Error& cause, Time now, bool quiet = false);

  // Does what can be done without blocking, and returns whether there was anything.
  bool Advance(Time now);

 private:
  bool matched() const { return arrived_ == roll_.world_size(); }
  void Form();
  bool AdvanceOperation(Time now);
  bool CollectRequests(Time now);
  void Admit(int rank, const Request& request, Time now);
  void NoteStreams(Time now);
  bool StartSlice(Time now);
  bool FinishSlice(Time now);
  uint64_t ReadySteps(int rank) const;
  void Complete(Time now);
  void SetDeadline(Time now, Milliseconds timeout);
  void MissDeadline(Time now);
  Error Blame(ErrorCode code, int rank, std::string_view cause) const;
  std::optional<Stall> CurrentStall() const;
  std::string DescribePlace() const;

  const std::string name_;
  const Setting setting_;
  const Time founded_;

  Roll roll_;
  bool formed_ = false;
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
  int arrived_ = 0;
  int first_rank_ = 0;  // The first to arrive, whom the others are compared with.
  Time deadline_ = kNever;
  Milliseconds timeout_{};  // The one that set the deadline.
  plan::Plan plan_;
  plan::Lane* lane_ = nullptr;
  uint64_t finished_steps_ = 0;
  Range slice_;  // Empty while the lane is idle.
  Time slice_started_;
  OpStats stats_;
};

}  // namespace gradbus::queue
