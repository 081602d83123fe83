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
#include "daemon/queue/status.h"

namespace gradbus::queue {

// Hears of each failure that ends somebody's wait or could hide a fault; not of orderly endings.
using FailureObserver = std::function<void(const Error&)>;

// One group of ranks. It matches their operations one at a time, in order, and runs each on a
// lane once all agree. The first failure is final: it ends every wait, and the ranks join anew.
//
// Borrows each rank's port from Add() until Remove().
class Group {
 public:
  Group(const Membership& founder, StagingGeometry staging, plan::Executors executors, uint64_t job,
        FailureObserver on_failure);

  const std::string& name() const { return name_; }
  bool empty() const { return present_.none(); }
  bool failed() const { return failure_.has_value(); }
  const Counts& counts() const { return counts_; }
  // Streams and kernels ring no doorbell, so such a group needs its turns unasked.
  bool waits_for_gpu() const { return arrived_ == world_size_ && lane_ == gpu_lane_.get(); }
  Time deadline() const { return deadline_; }
  GroupStatus Status() const;

  // Throws if the rank does not fit. While the group is forming nobody can tell who is right, so
  // that fails the group too.
  void Add(const Membership& membership, RankPort& port, Time now);
  void Remove(int rank, std::string_view cause, bool orderly);
  void Abort(int rank, std::string_view reason);
  void Stop(std::string_view cause) { Fail(ErrorCode::kDaemonLost, {}, cause); }

  // Does what can be done without blocking, and returns whether there was anything.
  bool Advance(Time now);

 private:
  struct Member {
    RankPort* port = nullptr;
    int pid = 0;
    uint32_t uid = 0;
    Milliseconds timeout{};
    uint64_t staged_bytes = 0;
    int gpu = kHost;  // The last one that it used.
  };

  bool CollectRequests(Time now);
  void Admit(int rank, const Request& request, Time now);
  bool RunSlices(Time now);
  uint64_t ReadySteps(int rank) const;
  void Complete();
  void MissDeadline();
  void SetDeadline(Time now, Milliseconds timeout);
  void Fail(ErrorCode code, const RankSet& culprits, std::string_view cause, bool quiet = false) {
    Fail({code, std::string(cause), RankList::Of(culprits)}, quiet);
  }
  void Fail(const Error& cause, bool quiet = false);
  std::string DescribeRank(int rank) const;
  std::string DescribePlace() const;

  const std::string name_;
  const int world_size_;
  const StagingGeometry staging_;
  const std::unique_ptr<plan::Lane> host_lane_;
  const std::unique_ptr<plan::Lane> gpu_lane_;
  const FailureObserver on_failure_;

  std::vector<Member> members_;
  RankSet present_;
  bool formed_ = false;
  std::optional<Error> failure_;
  bool closing_ = false;  // The failure is only that a rank left in good order.
  Counts counts_;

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
  OpStats stats_;
};

}  // namespace gradbus::queue
