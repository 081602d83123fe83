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

#include "daemon/queue/generation_log.h"
#include "daemon/queue/group.h"

namespace gradbus::queue {

// The gradient queue, which holds every job and group on this node. A job is all the ranks that
// share one ticket.
//
// It polls only the groups that are awake, so idle and stalled ones cost the others nothing. It
// does no I/O and reads no clock. Only the event loop calls it, and none of its callbacks may.
class Queue final : public GroupRegistry {
 public:
  // An operation that has succeeded, or else a failure.
  struct Event {
    const plan::Tenant& tenant;
    std::string_view job_name;
    const Group& group;
    const OpRecord* operation;
    const Error* failure;
  };
  using Observer = std::function<void(const Event&)>;
  // Connects a group that has formed with remote ranks. It is given the job's secret.
  using OnGroupFormed =
      std::function<std::shared_ptr<RemoteLink>(const std::string&, const MemberTable&)>;

  Queue(engine::Engines engines, StagingGeometry staging, Observer on_failure,
        OnGroupFormed on_formed = nullptr);

  // Has `observer` called with every event from now on.
  void Subscribe(Observer observer) { subscriber_ = std::move(observer); }

  // Puts the rank in the job's group of that name, or in its next generation if that has ended.
  void Add(const JoinRequest& join, GroupMember& member, GroupMember* earlier, Time now) override;
  // These and Supersede() ignore a member that is not in the queue, such as a stale one.
  void Remove(GroupMember& member, const Departure& departure, Time now) override;
  void Abort(GroupMember& member, const AbortRequest& request, Time now) override;
  void Wake(GroupMember& member, Time now) override;
  // Adds a group that has formed on another node. `ranks` lists this node's, and at least one of
  // them has a member.
  void Install(std::span<const FormedRank> ranks, uint32_t generation, const Lineage& lineage,
               std::shared_ptr<RemoteLink> link, Time now);
  // Fails the group that a rejoining rank was in, and adds the ranks that it has lost to `rejoin`.
  void Supersede(GroupMember& earlier, RejoinInfo& rejoin, Time now);
  // Takes the job's waiting joins out of the queue, so that they can go to another daemon.
  std::vector<PendingJoin> WithdrawJoins(const std::string& secret);
  // Fails the job's group of that name, or all its groups if that is empty. Returns their names.
  std::vector<std::string> AbortJob(uint64_t id, std::string_view group, const Error& cause,
                                    Time now);
  // Fails the job's groups of that size that wait for one of `exited` to join for the first time.
  void FailJoins(const std::string& secret, const RankSet& exited, int world_size, Time now);
  // Fails every group because the daemon is about to exit.
  void Stop(std::string_view cause, Time now);

  // Gives each group that is awake one turn, and returns whether any had something to do.
  bool Advance(Time now) { return Advance(now, kPollingTime); }
  // Does the same, but puts every group that waits for its ranks to sleep. If it returns false, the
  // caller may sleep until a rank rings, an engine finishes or NextDeadline() passes.
  bool PrepareToSleep(Time now) { return Advance(now, {}); }
  // Returns a time no later than the earliest deadline of the sleeping groups.
  Time NextDeadline() const { return next_deadline_; }

  bool WaitsForGpu() const;
  // Whether the ranks of a recently active group are running an operation themselves.
  bool WatchesExchange() const;
  // Whether any group is forming or running.
  bool HasLiveGroup() const;
  // Returns when the job's oldest forming group was created, or kNever if none is forming.
  Time FormingSince(const std::string& secret) const;
  // Returns the job's number, or 0 if it has no group here.
  uint64_t JobId(const std::string& secret) const;
  QueueStatus Status(Detail detail = Detail::kSummary) const;

  // Calls `visit` with the CPU that each rank of a group that is awake last submitted from.
  template <class Visitor>
  void ForEachCpu(Visitor visit) const {
    for (const Entry* entry : awake_) {
      for (const MemberTable::Entry* rank : entry->group.members().local()) {
        if (rank->endpoint != nullptr) visit(rank->endpoint->cpu());
      }
    }
  }

 private:
  // How long a group is polled after it last did something. After that its ranks have to ring.
  static constexpr Milliseconds kPollingTime{10};

  struct Entry {
    // `dependencies_of` makes the group's dependencies, given this entry.
    template <class Function>
    Entry(const JoinRequest& join, uint32_t previous_generation, Function dependencies_of, Time now)
        : group(join, previous_generation, dependencies_of(*this), now) {}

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
    JoinRequest first_join;
  };
  struct Location {
    std::list<Job>::iterator job;
    Entries::iterator entry;
    std::optional<PendingJoin> join = std::nullopt;  // Empty if the group formed on another node.
  };

  bool Advance(Time now, Milliseconds polling_time);
  void Wake(Entry& entry, Time now);
  void WakeOverdue(Time now);
  std::list<Job>::iterator FindOrAddJob(const JoinRequest& join);
  Entries::iterator CreateGroup(std::list<Job>::iterator job, const JoinRequest& first_join,
                                uint32_t previous_generation, Time now);
  void EraseGroup(const Location& location);
  // Returns the generation of that name that is forming or running, or the end.
  static Entries::iterator FindLive(Job& job, std::string_view name);
  static uint32_t LatestGeneration(const Job& job, std::string_view name);
  static void CheckSameLaunch(const JoinRequest& first, const JoinRequest& join);
  // Throws if the rank is stale. If it comes from a later generation than this daemon knew of, the
  // ranks that turn out to be stale lose their places.
  void CheckRejoin(const JoinRequest& join, const RejoinInfo& rejoin);
  void EjectStale(const JoinRequest& witness);
  // Tells a forming group what is known of the ranks of the generation before.
  static void LinkToParent(Job& job, Group& next, const Lineage& parent);
  // Returns the ranks of `group` whose processes have missed a deadline in another of the job's.
  static RankSet LateElsewhere(const Job& job, const Group& group);
  void OnGroupStarted(Job& job, const Group& group);
  void Record(const Event& event);

  const engine::Engines engines_;
  const StagingGeometry staging_;
  const Observer on_failure_;
  const OnGroupFormed on_formed_;
  Observer subscriber_;
  std::list<Job> jobs_;
  std::unordered_map<const GroupMember*, Location> locations_;
  std::vector<Entry*> awake_;
  Time next_deadline_ = kNever;
  uint64_t last_job_id_ = 0;
  Counts closed_counts_;
  std::deque<JobStatus> ended_;
  Statistics statistics_;
  GenerationLog generations_;
};

}  // namespace gradbus::queue
