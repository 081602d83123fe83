#include "daemon/queue/queue.h"

#include <algorithm>
#include <utility>

namespace gradbus::queue {
namespace {

constexpr size_t kEndedGroups = 16;

}  // namespace

Queue::Queue(plan::Executors executors, StagingGeometry staging, Observer on_failure,
             Convener convene)
    : executors_(executors),
      staging_(staging),
      on_failure_(std::move(on_failure)),
      convene_(std::move(convene)) {}

Queue::Entries::iterator Queue::FindLive(Job& job, std::string_view name) {
  return std::ranges::find_if(job.groups, [&](const Entry& entry) {
    return entry.group.name() == name && entry.group.live();
  });
}

uint32_t Queue::LatestGeneration(const Job& job, std::string_view name) {
  uint32_t latest = 0;
  for (const Entry& entry : job.groups) {
    const Group& group = entry.group;
    if (group.name() == name && group.formed())
      latest = std::max(latest, group.roll().generation());
  }
  return latest;
}

void Queue::CheckRejoin(Job& job, const JoinRequest& join, const RejoinInfo& rejoin) {
  const uint32_t latest = LatestGeneration(job, join.group_name);
  const auto live = FindLive(job, join.group_name);
  // Word of the latest generation may have been lost on its way to the rank's node.
  const auto never_heard = [&](const Entry& entry) {
    const Roll& roll = entry.group.roll();
    return join.remote_node && entry.group.name() == join.group_name &&
           roll.generation() == latest && roll.world_size() == join.world_size &&
           roll[join.rank].far && roll[join.rank].pid == join.pid;
  };
  if ((latest <= rejoin.generation || std::ranges::any_of(job.groups, never_heard)) &&
      (live == job.groups.end() || !live->group.formed())) {
    return;
  }
  throw Error(
      ErrorCode::kRankLost,
      fmt::format("rejoining group {:?}: it has gone on to generation {} without rank {} of "
                  "generation {}; end this process",
                  join.group_name, latest, join.rank, rejoin.generation),
      RankList::Of(OnlyRank(join.rank)));
}

std::list<Queue::Job>::iterator Queue::FindOrAddJob(const JoinRequest& join) {
  const auto job = std::ranges::find(jobs_, join.secret, &Job::secret);
  if (job != jobs_.end()) return job;
  const plan::Tenant tenant = {join.uid, ++last_job_id_, join.weight};
  return jobs_.insert(job, Job{tenant, join.secret, join.job_name, {}, {}});
}

Queue::Entries::iterator Queue::Found(std::list<Job>::iterator job, const JoinRequest& founder,
                                      uint32_t after, Time now) {
  const auto setting = [&](Entry& entry) {
    return Group::Setting{
        .staging = staging_,
        .executors = executors_,
        .tenant = job->tenant,
        .on_failure =
            [this, job, &entry](const Error& error) {
              Note({job->tenant, job->name, entry.group, nullptr, &error});
            },
        .on_success =
            [this, job, &entry](const OpRecord& record) {
              Note({job->tenant, job->name, entry.group, &record, nullptr});
            },
        // It stays awake for as long as its own turns get somewhere.
        .wake = [this, &entry] { Wake(entry, entry.last_progress); },
        .convene = [this, job](const Roll& roll) { return convene_(job->secret, roll); },
    };
  };
  return job->groups.emplace(job->groups.end(), founder, after, setting, now);
}

void Queue::Note(const Event& event) {
  if (const OpRecord* record = event.operation) {
    Statistics::OfKind& totals = statistics_.kinds.at(static_cast<size_t>(record->kind));
    const Time complete = std::ranges::max(record->arrivals);
    ++totals.operations;
    totals.bytes += record->bytes;
    totals.waiting.Add(complete - record->opened);
    totals.running.Add(record->finished - complete);
    if (record->nonfinite_gradient) ++statistics_.nonfinite_gradients;
  } else {
    // A later daemon on another node may know more causes.
    auto code = static_cast<size_t>(event.failure->code());
    if (code >= statistics_.failures.size()) code = static_cast<size_t>(ErrorCode::kInternal);
    ++statistics_.failures.at(code);
    on_failure_(event.tenant, event.job_name, *event.failure);
  }
  if (tap_) tap_(event);
}

RankSet Queue::Supersede(RankEndpoint& earlier, Time now) {
  Group& group = places_.at(&earlier).entry->group;
  group.Abort(earlier, "has begun to re-form the group; rejoin", now);
  return group.roll().lost();
}

void Queue::Install(const JoinRequest& founder, std::span<const Placement> ranks,
                    uint32_t generation, std::shared_ptr<Tie> tie, Time now) {
  const auto job = FindOrAddJob(founder);
  JoinRequest seated = founder;
  // The group may have shrunk.
  seated.world_size = static_cast<int>(ranks.size());
  const auto entry = Found(job, seated, generation - 1, now);
  entry->group.Install(ranks, std::move(tie));
  for (const Placement& rank : ranks) {
    if (rank.port != nullptr) places_[rank.port] = {job, entry};
  }
  Wake(*entry, now);
}

Time Queue::FormingSince(const std::string& secret) const {
  Time since = kNever;
  const auto job = std::ranges::find(jobs_, secret, &Job::secret);
  if (job == jobs_.end()) return since;
  for (const Entry& entry : job->groups) {
    if (entry.group.live() && !entry.group.formed()) since = std::min(since, entry.group.founded());
  }
  return since;
}

uint64_t Queue::JobId(const std::string& secret) const {
  const auto job = std::ranges::find(jobs_, secret, &Job::secret);
  return job == jobs_.end() ? 0 : job->tenant.job;
}

void Queue::Add(const JoinRequest& join, RankEndpoint& port, RankEndpoint* earlier, Time now) {
  JoinRequest seated = join;
  if (earlier != nullptr && seated.rejoin) seated.rejoin->lost |= Supersede(*earlier, now);
  const auto job = FindOrAddJob(seated);
  if (seated.rejoin) CheckRejoin(*job, seated, *seated.rejoin);
  auto entry = FindLive(*job, seated.group_name);
  if (entry == job->groups.end()) {
    entry = Found(job, seated, LatestGeneration(*job, seated.group_name), now);
  }
  // A new group takes its founder, so a refusal leaves no empty group behind.
  entry->group.Add(seated, port, now);
  places_[&port] = {job, entry};
  Wake(*entry, now);
}

void Queue::Remove(RankEndpoint& port, const Departure& departure, Time now) {
  const Place place = places_.at(&port);
  places_.erase(&port);
  Group& group = place.entry->group;
  const int rank = group.roll().RankOf(port);
  group.Remove(port, departure, now);
  // The next generation may be waiting for this rank.
  if (const auto next = FindLive(*place.job, group.name()); next != place.job->groups.end()) {
    const bool follows = group.formed() && !next->group.formed() &&
                         next->group.roll().generation() == group.roll().generation() + 1;
    if (follows && group.roll().lost()[rank]) next->group.WriteOff(OnlyRank(rank));
    Wake(*next, now);
  }
  if (group.roll().present().none()) Close(place);
}

void Queue::Close(const Place& place) {
  Job& job = *place.job;
  const Group& group = place.entry->group;
  if (group.remarkable()) {
    if (ended_.size() == kEndedGroups) ended_.pop_front();
    ended_.push_back({job.tenant.job,
                      job.tenant.user,
                      job.name,
                      job.tenant.weight,
                      group.counts(),
                      {group.Status(Detail::kHistory)}});
  }
  job.closed_counts += group.counts();
  std::erase(awake_, &*place.entry);
  job.groups.erase(place.entry);
  if (!job.groups.empty()) return;
  closed_counts_ += job.closed_counts;
  jobs_.erase(place.job);
}

void Queue::Abort(RankEndpoint& port, std::string_view reason, Time now) {
  places_.at(&port).entry->group.Abort(port, fmt::format("aborted the group: {:?}", reason), now);
}

std::vector<std::string> Queue::AbortJob(uint64_t id, std::string_view group, const Error& cause,
                                         Time now) {
  std::vector<std::string> aborted;
  for (Job& job : jobs_) {
    for (Entry& entry : job.groups) {
      const bool named = group.empty() || group == entry.group.name();
      if (job.tenant.job != id || !named || entry.group.failed()) continue;
      entry.group.Fail(cause, now);
      aborted.push_back(entry.group.name());
    }
  }
  return aborted;
}

void Queue::Stop(std::string_view cause, Time now) {
  for (Job& job : jobs_) {
    for (Entry& entry : job.groups)
      entry.group.Fail({ErrorCode::kDaemonLost, std::string(cause)}, now);
  }
}

void Queue::Wake(RankEndpoint& port, Time now) { Wake(*places_.at(&port).entry, now); }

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

bool Queue::Advance(Time now, Milliseconds wakefulness) {
  if (now >= next_deadline_) WakeOverdue(now);
  bool progressed = false;
  std::erase_if(awake_, [&](Entry* entry) {
    Group& group = entry->group;
    const bool drowsy = group.waits_for_ranks() && now - entry->last_progress >= wakefulness;
    // Whatever was published before the flags went up rang no doorbell, so one more look follows.
    if (drowsy) group.SetAsleep(true);
    if (group.Advance(now)) {
      if (drowsy) group.SetAsleep(false);
      entry->last_progress = now;
      progressed = true;
    } else if (drowsy) {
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

bool Queue::HasLiveGroup() const {
  return std::ranges::any_of(places_,
                             [](const auto& each) { return !each.second.entry->group.failed(); });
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
