#include "daemon/queue/queue.h"

#include <algorithm>
#include <utility>

namespace gradbus::queue {

Queue::Queue(plan::Executors executors, StagingGeometry staging, Observer on_failure)
    : executors_(executors), staging_(staging), on_failure_(std::move(on_failure)) {}

void Queue::Add(const Membership& membership, RankPort& port, Time now) {
  auto job = std::ranges::find(jobs_, membership.secret, &Job::secret);
  if (job == jobs_.end()) {
    job = jobs_.insert(job, Job{++last_job_id_, membership.secret, membership.job_name, {}, {}});
  }
  auto group = std::ranges::find_if(job->groups, [&](const Group& candidate) {
    return candidate.name() == membership.group_name && !candidate.failed();
  });
  if (group == job->groups.end()) {
    group = job->groups.emplace(
        group, membership, staging_, executors_, job->id,
        [this, job](const Error& error) { on_failure_(job->id, job->name, error); });
  }
  // A new group takes its founder, so a refusal leaves no empty group behind.
  group->Add(membership, port, now);
  seats_[&port] = {job, group, membership.rank};
}

void Queue::Remove(RankPort& port, std::string_view cause, bool orderly) {
  const auto [job, group, rank] = seats_.at(&port);
  seats_.erase(&port);
  group->Remove(rank, cause, orderly);
  if (!group->empty()) return;
  job->closed_counts += group->counts();
  job->groups.erase(group);
  if (!job->groups.empty()) return;
  closed_counts_ += job->closed_counts;
  jobs_.erase(job);
}

void Queue::Abort(RankPort& port, std::string_view reason) {
  const Seat& seat = seats_.at(&port);
  seat.group->Abort(seat.rank, reason);
}

void Queue::Stop(std::string_view cause) {
  for (Job& job : jobs_) {
    for (Group& group : job.groups) group.Stop(cause);
  }
}

bool Queue::Advance(Time now) {
  bool progressed = false;
  for (Job& job : jobs_) {
    for (Group& group : job.groups) progressed |= group.Advance(now);
  }
  return progressed;
}

Time Queue::NextDeadline() const {
  Time next = kNever;
  for (const Job& job : jobs_) {
    for (const Group& group : job.groups) next = std::min(next, group.deadline());
  }
  return next;
}

template <class Predicate>
bool Queue::AnyGroup(Predicate predicate) const {
  return std::ranges::any_of(
      jobs_, [&](const Job& job) { return std::ranges::any_of(job.groups, predicate); });
}

bool Queue::WaitsForGpu() const { return AnyGroup(&Group::waits_for_gpu); }

bool Queue::HasLiveGroup() const { return AnyGroup(std::not_fn(&Group::failed)); }

QueueStatus Queue::Status() const {
  QueueStatus status = {closed_counts_, {}};
  for (const Job& job : jobs_) {
    JobStatus job_status = {job.id, job.name, job.closed_counts, {}};
    for (const Group& group : job.groups) {
      job_status.counts += group.counts();
      job_status.groups.push_back(group.Status());
    }
    status.counts += job_status.counts;
    status.jobs.push_back(std::move(job_status));
  }
  return status;
}

}  // namespace gradbus::queue
