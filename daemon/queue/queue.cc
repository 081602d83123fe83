#include "daemon/queue/queue.h"

#include <algorithm>

namespace gradbus::queue {
namespace {

constexpr size_t kEndedGroups = 16;

}  // namespace

Queue::Queue(engine::Engines engines, StagingGeometry staging, Observer on_failure,
             OnGroupFormed on_formed)
    : engines_(engines),
      staging_(staging),
      on_failure_(std::move(on_failure)),
      on_formed_(std::move(on_formed)) {}

Queue::Entries::iterator Queue::FindLive(Job& job, std::string_view name) {
  return std::ranges::find_if(job.groups, [&](const Entry& entry) {
    return entry.group.name() == name && entry.group.live();
  });
}

uint32_t Queue::LatestGeneration(const Job& job, std::string_view name) {
  uint32_t latest = 0;
  for (const Entry& entry : job.groups) {
    const Group& group = entry.group;
    if (group.name() == name && group.members().formed())
      latest = std::max(latest, group.members().generation());
  }
  return latest;
}

void Queue::CheckSameLaunch(const JoinRequest& first, const JoinRequest& join) {
  if (first.fingerprint.Matches(join.fingerprint)) return;
  const auto describe = [](const JoinRequest& rank) {
    return fmt::format("rank {} of {:?} (pid {}{})", rank.rank, rank.job_name, rank.pid,
                       rank.remote_node ? " on node " + *rank.remote_node : "");
  };
  throw Error(
      ErrorCode::kMismatch,
      fmt::format("joining group {:?}: {} and {} use the same MASTER_PORT, but "
                  "{}; if they are two jobs, give each its own MASTER_PORT, and if they are "
                  "one, set GRADBUS_JOB_ID to the same text on all its ranks",
                  join.group_name, describe(join), describe(first),
                  first.fingerprint.program != join.fingerprint.program
                      ? "differ in their commands, working folders, job names or GRADBUS_JOB_ID"
                      : "were started by different processes"),
      RankList::Of(OnlyRank(join.rank)));
}

void Queue::CheckRejoin(const JoinRequest& join, const RejoinInfo& rejoin) {
  const GenerationLog::Latest latest = generations_.Find(join.secret, join.group_name);
  const auto refuse = [&](uint32_t generation) {
    throw StaleRankError(join.group_name, join.rank, rejoin.generation, generation);
  };
  if (!latest.lineage.Admits(rejoin.lineage.epoch, join.rank)) refuse(latest.generation);
  if (const auto job = std::ranges::find(jobs_, join.secret, &Job::secret); job != jobs_.end()) {
    const auto live = FindLive(*job, join.group_name);
    if (live != job->groups.end() && live->group.members().formed())
      refuse(live->group.members().generation());
  }
  if (generations_.Update(join.secret, join.group_name, {rejoin.generation, rejoin.lineage}))
    EjectStale(join);
}

void Queue::EjectStale(const JoinRequest& witness) {
  const auto job = std::ranges::find(jobs_, witness.secret, &Job::secret);
  if (job == jobs_.end()) return;
  const auto entry = FindLive(*job, witness.group_name);
  if (entry == job->groups.end()) return;
  const GenerationLog::Latest latest = generations_.Find(witness.secret, witness.group_name);
  const MemberTable& members = entry->group.members();
  RankSet stale;
  for (const int rank : Members(members.present())) {
    const std::optional<RejoinInfo>& rejoin = members[rank].rejoin;
    if (!rejoin || latest.lineage.Admits(rejoin->lineage.epoch, rank)) continue;
    stale.set(rank);
    locations_.erase(members[rank].member);
    members[rank].member->Fail(
        StaleRankError(witness.group_name, rank, rejoin->generation, latest.generation));
  }
  entry->group.Eject(stale);
  if (members.present().none()) EraseGroup({job, entry});
}

void Queue::LinkToParent(Job& job, Group& next, const Lineage& parent) {
  for (const Entry& entry : job.groups) {
    const MemberTable& members = entry.group.members();
    if (entry.group.name() == next.name() && members.formed() &&
        members.lineage().epoch == parent.epoch) {
      next.Follow(members);
    }
  }
}

RankSet Queue::LateElsewhere(const Job& job, const Group& group) {
  const auto timed_out = [](const Group& each) {
    return each.members().formed() && each.error() != nullptr &&
           each.error()->code() == ErrorCode::kDeadlineExceeded;
  };
  RankSet late;
  // Only a group to which a rank has passed the timeout on has no culprits of its own.
  if (!timed_out(group) || group.error()->ranks().count != 0) return late;
  for (const Entry& entry : job.groups) {
    if (!timed_out(entry.group)) continue;
    const MemberTable& others = entry.group.members();
    for (const int culprit : Members(entry.group.error()->ranks().Listed() & others.present()))
      late |= group.members().RanksOfProcess(others[culprit]);
  }
  return late;
}

void Queue::OnGroupStarted(Job& job, const Group& group) {
  const MemberTable& members = group.members();
  generations_.Update(job.secret, group.name(), {members.generation(), members.lineage()});
  for (const Entry& entry : job.groups) {
    const MemberTable& earlier = entry.group.members();
    if (&earlier == &members || entry.group.name() != group.name() || !earlier.formed()) continue;
    const RankSet continuing = members.Continuing(earlier.lineage().epoch);
    for (const int rank : Members(earlier.present() & ~continuing))
      earlier[rank].member->Evict(members.generation());
  }
}

std::list<Queue::Job>::iterator Queue::FindOrAddJob(const JoinRequest& join) {
  const auto job = std::ranges::find(jobs_, join.secret, &Job::secret);
  if (job != jobs_.end()) return job;
  const plan::Tenant tenant = {join.uid, ++last_job_id_, join.weight};
  return jobs_.insert(job, Job{tenant, join.secret, join.job_name, {}, {}, join});
}

Queue::Entries::iterator Queue::CreateGroup(std::list<Job>::iterator job,
                                            const JoinRequest& first_join,
                                            uint32_t previous_generation, Time now) {
  const auto dependencies_of = [&](Entry& entry) {
    return Group::Dependencies{
        .staging = staging_,
        .engines = engines_,
        .tenant = job->tenant,
        .on_failure =
            [this, job, &entry](const Error& error) {
              Record({job->tenant, job->name, entry.group, nullptr, &error});
            },
        .on_success =
            [this, job, &entry](const OpRecord& record) {
              Record({job->tenant, job->name, entry.group, &record, nullptr});
            },
        // A wake-up is not progress, so it does not extend the time for which the group is polled.
        .wake = [this, &entry] { Wake(entry, entry.last_progress); },
        .on_formed = [this,
                      job](const MemberTable& members) { return on_formed_(job->secret, members); },
        .on_start = [this, job, &entry] { OnGroupStarted(*job, entry.group); },
    };
  };
  return job->groups.emplace(job->groups.end(), first_join, previous_generation, dependencies_of,
                             now);
}

void Queue::Record(const Event& event) {
  if (const OpRecord* record = event.operation) {
    Statistics::OfKind& totals = statistics_.kinds.at(static_cast<size_t>(record->kind));
    const Time complete = record->last_arrival();
    ++totals.operations;
    totals.bytes += record->bytes;
    totals.waiting.Add(complete - record->opened);
    totals.running.Add(record->finished - complete);
    if (record->nonfinite_gradient) ++statistics_.nonfinite_gradients;
  } else {
    ++statistics_.failures.at(static_cast<size_t>(event.failure->code()));
    on_failure_(event);
  }
  if (subscriber_) subscriber_(event);
}

void Queue::Supersede(GroupMember& earlier, RejoinInfo& rejoin, Time now) {
  const auto found = locations_.find(&earlier);
  if (found == locations_.end()) return;
  Group& group = found->second.entry->group;
  group.Abort(group.members().RankOf(earlier), ErrorCode::kAborted,
              "has begun to re-form the group; rejoin", now);
  rejoin.lost = RangesOf(SetOf(rejoin.lost) | group.members().lost() |
                         LateElsewhere(*found->second.job, group));
}

std::vector<PendingJoin> Queue::WithdrawJoins(const std::string& secret) {
  std::vector<PendingJoin> joins;
  const auto job = std::ranges::find(jobs_, secret, &Job::secret);
  if (job == jobs_.end()) return joins;
  std::vector<Location> forming;
  for (auto entry = job->groups.begin(); entry != job->groups.end(); ++entry) {
    if (!entry->group.ended() && !entry->group.members().formed()) forming.push_back({job, entry});
  }
  for (const Location& location : forming) {
    for (const auto& [rank, entry] : location.entry->group.members().entries()) {
      const auto withdrawn = locations_.extract(entry.member);
      if (withdrawn && withdrawn.mapped().join) joins.push_back(*withdrawn.mapped().join);
    }
    EraseGroup(location);
  }
  return joins;
}

void Queue::Install(std::span<const FormedRank> ranks, uint32_t generation, const Lineage& lineage,
                    std::shared_ptr<RemoteLink> link, Time now) {
  const JoinRequest& join = std::ranges::find_if(ranks, &FormedRank::member)->join;
  const auto job = FindOrAddJob(join);
  const auto entry = CreateGroup(job, join, generation - 1, now);
  entry->group.Install(ranks, lineage, std::move(link), now);
  for (const FormedRank& rank : ranks) {
    if (rank.member != nullptr) locations_[rank.member] = {job, entry};
  }
  Wake(*entry, now);
}

Time Queue::FormingSince(const std::string& secret) const {
  Time since = kNever;
  const auto job = std::ranges::find(jobs_, secret, &Job::secret);
  if (job == jobs_.end()) return since;
  for (const Entry& entry : job->groups) {
    if (entry.group.live() && !entry.group.members().formed())
      since = std::min(since, entry.group.created());
  }
  return since;
}

uint64_t Queue::JobId(const std::string& secret) const {
  const auto job = std::ranges::find(jobs_, secret, &Job::secret);
  return job == jobs_.end() ? 0 : job->tenant.job;
}

void Queue::Add(const JoinRequest& join, GroupMember& member, GroupMember* earlier, Time now) {
  JoinRequest request = join;
  if (earlier != nullptr && request.rejoin) Supersede(*earlier, *request.rejoin, now);
  if (const auto job = std::ranges::find(jobs_, join.secret, &Job::secret); job != jobs_.end())
    CheckSameLaunch(job->first_join, request);
  if (request.rejoin) CheckRejoin(request, *request.rejoin);
  const Lineage latest = generations_.Find(join.secret, join.group_name).lineage;
  request.min_epoch = std::max(request.min_epoch, latest.epoch + 1);
  // A rank that has missed the latest generation's forming knows nothing of its losses.
  if (request.rejoin && request.rejoin->lineage.epoch != latest.epoch) request.rejoin->lost.clear();
  const auto job = FindOrAddJob(request);
  auto entry = FindLive(*job, request.group_name);
  if (entry == job->groups.end()) {
    entry = CreateGroup(job, request, LatestGeneration(*job, request.group_name), now);
  }
  if (request.rejoin && request.rejoin->lineage.epoch == latest.epoch)
    LinkToParent(*job, entry->group, latest);
  // A new group always accepts its first rank, so a refusal leaves no empty group behind.
  entry->group.Add(request, member, now);
  locations_[&member] = {job, entry, PendingJoin{request, &member, now}};
  Wake(*entry, now);
}

void Queue::Remove(GroupMember& member, const Departure& departure, Time now) {
  const auto found = locations_.extract(&member);
  if (!found) return;
  const Location& location = found.mapped();
  Group& group = location.entry->group;
  const int rank = group.members().RankOf(member);
  group.Remove(rank, departure, now);
  // The next generation may be waiting for this rank.
  if (const auto next = FindLive(*location.job, group.name()); next != location.job->groups.end()) {
    const bool follows = group.members().formed() && !next->group.members().formed() &&
                         next->group.members().generation() == group.members().generation() + 1;
    if (follows && group.members().lost()[rank]) next->group.MarkLost(OnlyRank(rank));
    if (follows) LinkToParent(*location.job, next->group, next->group.members().parent());
    Wake(*next, now);
  }
  if (group.members().present().none()) EraseGroup(location);
}

void Queue::EraseGroup(const Location& location) {
  Job& job = *location.job;
  const Group& group = location.entry->group;
  if (group.had_fault()) {
    if (ended_.size() == kEndedGroups) ended_.pop_front();
    ended_.push_back({job.tenant.job,
                      job.tenant.user,
                      job.name,
                      job.tenant.weight,
                      group.counts(),
                      {group.Status(Detail::kHistory)}});
  }
  job.closed_counts += group.counts();
  std::erase(awake_, &*location.entry);
  job.groups.erase(location.entry);
  if (!job.groups.empty()) return;
  closed_counts_ += job.closed_counts;
  jobs_.erase(location.job);
}

void Queue::Abort(GroupMember& member, const AbortRequest& request, Time now) {
  const auto found = locations_.find(&member);
  if (found == locations_.end()) return;
  Group& group = found->second.entry->group;
  group.Abort(group.members().RankOf(member), request.GroupCode(), request.Describe(), now);
}

std::vector<std::string> Queue::AbortJob(uint64_t id, std::string_view group, const Error& cause,
                                         Time now) {
  std::vector<std::string> aborted;
  for (Job& job : jobs_) {
    for (Entry& entry : job.groups) {
      const bool named = group.empty() || group == entry.group.name();
      if (job.tenant.job != id || !named) continue;
      if (!entry.group.ended()) aborted.push_back(entry.group.name());
      entry.group.Fail(cause, now);
    }
  }
  return aborted;
}

void Queue::FailJoins(const std::string& secret, const RankSet& exited, int world_size, Time now) {
  const auto job = std::ranges::find(jobs_, secret, &Job::secret);
  if (job == jobs_.end()) return;
  for (Entry& entry : job->groups) {
    const MemberTable& members = entry.group.members();
    const RankSet missing = members.awaited() & exited;
    // A later generation may shrink, or wait for a replacement.
    if (members.formed() || members.generation() > 1 || members.world_size() != world_size ||
        missing.none()) {
      continue;
    }
    entry.group.Fail(
        {ErrorCode::kRankLost,
         fmt::format("{} exited without joining; have every rank join", DescribeRanks(missing)),
         RankList::Of(missing)},
        now);
  }
}

void Queue::Stop(std::string_view cause, Time now) {
  for (Job& job : jobs_) {
    for (Entry& entry : job.groups)
      entry.group.Fail({ErrorCode::kDaemonLost, std::string(cause)}, now);
  }
}

void Queue::Wake(GroupMember& member, Time now) {
  if (const auto found = locations_.find(&member); found != locations_.end())
    Wake(*found->second.entry, now);
}

void Queue::Wake(Entry& entry, Time now) {
  entry.last_progress = now;
  if (std::exchange(entry.awake, true)) return;
  entry.group.SetAsleep(false);
  awake_.push_back(&entry);
}

void Queue::WakeOverdue(Time now) {
  next_deadline_ = kNever;
  for (Job& job : jobs_) {
    for (Entry& entry : job.groups) {
      if (now >= entry.group.deadline()) {
        Wake(entry, now);
      } else if (!entry.awake) {
        next_deadline_ = std::min(next_deadline_, entry.group.deadline());
      }
    }
  }
}

bool Queue::Advance(Time now, Milliseconds polling_time) {
  if (now >= next_deadline_) WakeOverdue(now);
  bool progressed = false;
  std::erase_if(awake_, [&](Entry* entry) {
    Group& group = entry->group;
    const bool may_sleep = group.waits_for_ranks() && now - entry->last_progress >= polling_time;
    // Whatever was published before the flags went up rang no doorbell, so the group is polled once
    // more.
    if (may_sleep) group.SetAsleep(true);
    if (group.Advance(now)) {
      if (may_sleep) group.SetAsleep(false);
      entry->last_progress = now;
      progressed = true;
    } else if (may_sleep) {
      entry->awake = false;
      next_deadline_ = std::min(next_deadline_, group.deadline());
    }
    return !entry->awake;
  });
  return progressed;
}

bool Queue::WaitsForGpu() const {
  return std::ranges::any_of(awake_,
                             [](const Entry* entry) { return entry->group.waits_for_gpu(); });
}

bool Queue::WatchesExchange() const {
  return std::ranges::any_of(awake_, [](const Entry* entry) { return entry->group.exchanging(); });
}

bool Queue::HasLiveGroup() const {
  return std::ranges::any_of(locations_,
                             [](const auto& each) { return !each.second.entry->group.ended(); });
}

QueueStatus Queue::Status(Detail detail) const {
  QueueStatus status = {closed_counts_, {}, {}, statistics_};
  for (const Job& job : jobs_) {
    JobStatus job_status = {job.tenant.job,    job.tenant.user,   job.name,
                            job.tenant.weight, job.closed_counts, {}};
    for (const Entry& entry : job.groups) {
      job_status.counts += entry.group.counts();
      job_status.groups.push_back(entry.group.Status(detail));
    }
    status.counts += job_status.counts;
    status.jobs.push_back(std::move(job_status));
  }
  if (detail == Detail::kHistory) status.ended.assign(ended_.begin(), ended_.end());
  return status;
}

}  // namespace gradbus::queue
