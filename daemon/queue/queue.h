#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/rank_endpoint.h"
#include "daemon/plan/executor.h"
#include "daemon/queue/group.h"
#include "daemon/queue/status.h"

namespace gradbus::queue {

// The gradient queue: every job and group on this node. A job is whoever holds one ticket.
//
// It polls only the groups that are awake, so idle and stalled ones cost the others nothing. It
// does no I/O and reads no clock. Only the daemon's event loop calls it.
class Queue final : public Roster {
 public:
  // An operation that has succeeded, or else a failure.
  struct Event {
    const plan::Tenant& tenant;
    std::string_view job_name;
    const Group& group;
    const OpRecord* operation;
    const Error* failure;
  };
  using Observer =
      std::function<void(const plan::Tenant&, std::string_view job_name, const Error&)>;
  // Called with a job's secret as a group with far ranks forms. It must not call the queue.
  using Convener = std::function<std::shared_ptr<Tie>(const std::string&, const Roll&)>;

  Queue(plan::Executors executors, StagingGeometry staging, Observer on_failure,
        Convener convene = nullptr);

  // Puts the rank in the job's group of that name, or in its next generation if it has failed.
  void Add(const JoinRequest& join, RankEndpoint& port, RankEndpoint* earlier, Time now) override;
  void Remove(RankEndpoint& port, const Departure& departure, Time now) override;
  void Abort(RankEndpoint& port, std::string_view reason, Time now) override;
  void Wake(RankEndpoint& port, Time now) override;

  // Seats this node's ranks of a group that has formed on another. `founder` is one of them, and
  // `ranks` are all, in order.
  void Install(const JoinRequest& founder, std::span<const Placement> ranks, uint32_t generation,
               std::shared_ptr<Tie> tie, Time now);
  // Fails the group of a rank that comes back, and returns the ranks that it has lost.
  RankSet Supersede(RankEndpoint& earlier, Time now);
  // When the oldest of the job's groups that are forming began to, or kNever.
  Time FormingSince(const std::string& secret) const;
  // 0 if the job has no group here.
  uint64_t JobId(const std::string& secret) const;

  // Calls `tap` with every event from now on. It must not call the queue.
  void Tap(std::function<void(const Event&)> tap) { tap_ = std::move(tap); }

  // Fails the job's group of that name, or all its groups if that is empty. Returns their names.
  std::vector<std::string> AbortJob(uint64_t id, std::string_view group, const Error& cause,
                                    Time now);
  // Fails every group because the daemon is about to exit.
  void Stop(std::string_view cause, Time now);

  // Gives each group that is awake one turn, and returns whether any had something to do.
  bool Advance(Time now) { return Advance(now, kWakefulness); }
  // The same, but sends every group that waits for its ranks to sleep. If it returns false, the
  // caller may sleep until a rank rings, a slice finishes or NextDeadline() passes.
  bool Doze(Time now) { return Advance(now, {}); }
  // It may be early.
  Time NextDeadline() const { return next_deadline_; }
  bool WaitsForGpu() const;
  // Whether any group is forming or running.
  bool HasLiveGroup() const;
  QueueStatus Status(Detail detail = Detail::kSummary) const;

  // Calls `visit` with each CPU that a rank of a group that is awake has last submitted from.
  template <class Visitor>
  void ForEachCpu(Visitor visit) const {
    for (const Entry* entry : awake_) {
      const Roll& roll = entry->group.roll();
      for (int rank = 0; rank < roll.world_size(); ++rank) {
        if (roll[rank].port != nullptr) visit(roll[rank].port->cpu());
      }
    }
  }

 private:
  // How long a group is polled after it last did something. After that its ranks have to ring.
  static constexpr Milliseconds kWakefulness{10};

  struct Entry {
    // `setting` makes the group's, given this entry.
    template <class Function>
    Entry(const JoinRequest& founder, uint32_t after, Function setting, Time now)
        : group(founder, after, setting(*this), now) {}

    Group group;
    bool awake = false;
    Time last_progress;
  };
  using Entries = std::list<Entry>;
  struct Job {
    plan::Tenant tenant;
    std::string secret;
    std::string name;
    Counts closed_counts;
    Entries groups;
  };
  struct Place {
    std::list<Job>::iterator job;
    Entries::iterator entry;
  };

  bool Advance(Time now, Milliseconds wakefulness);
  void Wake(Entry& entry, Time now);
  std::list<Job>::iterator FindOrAddJob(const JoinRequest& join);
  Entries::iterator Found(std::list<Job>::iterator job, const JoinRequest& founder, uint32_t after,
                          Time now);
  void WakeOverdue(Time now);
  // The generation of that name that is forming or running, or the end.
  static Entries::iterator FindLive(Job& job, std::string_view name);
  static uint32_t LatestGeneration(const Job& job, std::string_view name);
  static void CheckRejoin(Job& job, const JoinRequest& join, const RejoinInfo& rejoin);
  void Close(const Place& place);
  void Note(const Event& event);

  const plan::Executors executors_;
  const StagingGeometry staging_;
  const Observer on_failure_;
  const Convener convene_;
  std::list<Job> jobs_;
  std::unordered_map<const RankEndpoint*, Place> places_;
  std::vector<Entry*> awake_;
  Time next_deadline_ = kNever;  // Of the groups that sleep.
  uint64_t last_job_id_ = 0;
  Counts closed_counts_;
  std::deque<JobStatus> ended_;
  Statistics statistics_;
  std::function<void(const Event&)> tap_;
};

}  // namespace gradbus::queue
