#pragma once

#include <absl/container/flat_hash_map.h>

#include <functional>
#include <list>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/rank_port.h"
#include "daemon/plan/executor.h"
#include "daemon/queue/group.h"
#include "daemon/queue/status.h"

namespace gradbus::queue {

// The gradient queue: every job and group on this node. A job is whoever holds one ticket.
//
// It does no I/O and reads no clock. Only the daemon's event loop calls it.
class Queue final : public Roster {
 public:
  using Observer = std::function<void(uint64_t job_id, std::string_view job_name, const Error&)>;

  Queue(plan::Executors executors, StagingGeometry staging, Observer on_failure);

  // Puts the rank in the job's group of that name, or in a new one if that group has failed.
  void Add(const Membership& membership, RankPort& port, Time now) override;
  void Remove(RankPort& port, std::string_view cause, bool orderly) override;
  void Abort(RankPort& port, std::string_view reason) override;

  // Fails every group because the daemon is about to exit.
  void Stop(std::string_view cause);

  // Gives each group one turn, and returns whether any had something to do.
  bool Advance(Time now);
  Time NextDeadline() const;
  bool WaitsForGpu() const;
  // Whether any group is forming or running.
  bool HasLiveGroup() const;
  QueueStatus Status() const;

 private:
  struct Job {
    uint64_t id = 0;
    std::string secret;
    std::string name;
    Counts closed_counts;
    std::list<Group> groups;
  };
  struct Seat {
    std::list<Job>::iterator job;
    std::list<Group>::iterator group;
    int rank = 0;
  };

  template <class Predicate>
  bool AnyGroup(Predicate predicate) const;

  const plan::Executors executors_;
  const StagingGeometry staging_;
  const Observer on_failure_;
  std::list<Job> jobs_;
  absl::flat_hash_map<RankPort*, Seat> seats_;
  uint64_t last_job_id_ = 0;
  Counts closed_counts_;
};

}  // namespace gradbus::queue
