#include "daemon/queue/group.h"

#include <algorithm>
#include <utility>

#include "daemon/queue/mismatch.h"

namespace gradbus::queue {

Group::Group(const Membership& founder, StagingGeometry staging, plan::Executors executors,
             uint64_t job, FailureObserver on_failure)
    : name_(founder.group_name),
      world_size_(founder.world_size),
      staging_(staging),
      host_lane_(executors.host.OpenLane(job)),
      gpu_lane_(executors.gpu.OpenLane(job)),
      on_failure_(std::move(on_failure)),
      members_(world_size_),
      requests_(world_size_) {}

void Group::Add(const Membership& membership, RankPort& port, Time now) {
  const int rank = membership.rank;
  std::string conflict;
  RankSet culprits = OnlyRank(rank);
  if (membership.world_size != world_size_) {
    const int other = RankList::Of(present_).lowest[0];
    culprits.set(other);
    conflict = fmt::format(
        "ranks disagree on the world size: rank {} passed {} but rank {} passed {}; pass the same "
        "on every rank",
        other, world_size_, rank, membership.world_size);
  } else if (present_[rank]) {
    conflict = fmt::format("pids {} and {} both claim rank {}; give each process its own rank",
                           members_[rank].pid, membership.pid, rank);
  }
  if (!conflict.empty()) {
    if (!formed_) Fail(ErrorCode::kMismatch, culprits, conflict);
    throw Error(ErrorCode::kMismatch, fmt::format("joining group {:?}: {}", name_, conflict),
                RankList::Of(culprits));
  }

  members_[rank] = {
      .port = &port, .pid = membership.pid, .uid = membership.uid, .timeout = membership.timeout};
  present_.set(rank);
  SetDeadline(now, membership.timeout);
  if (std::cmp_less(present_.count(), world_size_)) return;
  formed_ = true;
  deadline_ = kNever;
  for (const Member& member : members_) member.port->Complete({});
}

void Group::Remove(int rank, std::string_view cause, bool orderly) {
  Fail(ErrorCode::kRankLost, OnlyRank(rank), fmt::format("{} {}", DescribeRank(rank), cause),
       /*quiet=*/orderly && formed_ && arrived_ == 0);
  members_[rank].port = nullptr;
  present_.reset(rank);
}

void Group::Abort(int rank, std::string_view reason) {
  Fail(ErrorCode::kAborted, OnlyRank(rank),
       fmt::format("{} aborted the group: {:?}", DescribeRank(rank), reason));
}

bool Group::Advance(Time now) {
  if (!formed_ || failed()) {
    if (now < deadline_) return false;
    MissDeadline();
    return true;
  }
  bool progressed = arrived_ < world_size_ && CollectRequests(now);
  try {
    if (arrived_ == world_size_) progressed |= RunSlices(now);
  } catch (const Error& error) {
    Fail(error);
    return true;
  }
  if (progressed || now < deadline_) return progressed;
  MissDeadline();
  return true;
}

bool Group::CollectRequests(Time now) {
  bool progressed = false;
  for (int rank = 0; rank < world_size_ && !failed(); ++rank) {
    if (requests_[rank] != nullptr) continue;
    try {
      const Request* request = members_[rank].port->Next();
      if (request == nullptr) continue;
      Admit(rank, *request, now);
    } catch (const Error& error) {
      Fail(error.code(), OnlyRank(rank), fmt::format("{}: {}", DescribeRank(rank), error.what()));
    }
    progressed = true;
  }
  if (progressed && !failed() && arrived_ == world_size_ - 1) {
    members_[std::ranges::find(requests_, nullptr) - requests_.begin()].port->ExpectLast();
  }
  return progressed;
}

void Group::Admit(int rank, const Request& request, Time now) {
  if (arrived_ == 0) {
    first_rank_ = rank;
  } else if (auto mismatch = FindMismatch(first_rank_, *requests_[first_rank_], rank, request)) {
    Fail(ErrorCode::kMismatch, OnlyRank(first_rank_) | OnlyRank(rank),
         *mismatch + "; submit the same operations in the same order on every rank");
    return;
  }
  requests_[rank] = &request;
  if (request.gpu != kHost) members_[rank].gpu = request.gpu;
  SetDeadline(now, request.timeout.count() != 0 ? request.timeout : members_[rank].timeout);
  if (++arrived_ < world_size_) return;
  plan_.Reset(requests_[0]->spec, requests_[0]->shapes, world_size_, staging_);
  lane_ = (request.gpu == kHost ? host_lane_ : gpu_lane_).get();
  finished_steps_ = 0;
  stats_ = {};
}

bool Group::RunSlices(Time now) {
  bool progressed = false;
  if (slice_.empty() && finished_steps_ < plan_.steps().count()) {
    uint64_t end = std::min(plan_.steps().count(), finished_steps_ + lane_->max_slice());
    for (int rank = 0; rank < world_size_; ++rank) end = std::min(end, ReadySteps(rank));
    if (end == finished_steps_) return false;
    slice_ = {finished_steps_, end};
    // Deadlines bound the wait for ranks. The engine's work ends by itself.
    deadline_ = kNever;
    lane_->Start(plan_, requests_, slice_);
    progressed = true;
  }
  if (!slice_.empty()) {
    if (!lane_->TryFinish(stats_)) return progressed;
    finished_steps_ = slice_.end;
    slice_ = {};
    for (int rank = 0; rank < world_size_; ++rank) {
      if (requests_[rank]->staging != nullptr) members_[rank].port->FinishSteps(finished_steps_);
    }
    deadline_ = now + timeout_;
  }
  if (finished_steps_ == plan_.steps().count()) Complete();
  return true;
}

uint64_t Group::ReadySteps(int rank) const {
  if (requests_[rank]->gpu != kHost && !members_[rank].port->StreamArrived())
    return finished_steps_;
  if (requests_[rank]->staging == nullptr) return plan_.steps().count();
  // Taking at most half of the slots leaves the rank the other half to work on meanwhile.
  return std::clamp(members_[rank].port->StagedSteps(), finished_steps_,
                    finished_steps_ + (staging_.slots / 2));
}

void Group::Complete() {
  counts_ += {1, plan_.total_elements() * SizeOf(plan_.spec().input_type)};
  for (int rank = 0; rank < world_size_; ++rank) {
    members_[rank].staged_bytes += std::exchange(requests_[rank], nullptr)->staged_bytes;
    members_[rank].port->Complete(stats_);
  }
  arrived_ = 0;
  deadline_ = kNever;
}

void Group::SetDeadline(Time now, Milliseconds timeout) {
  if (now + timeout >= deadline_) return;
  deadline_ = now + timeout;
  timeout_ = timeout;
}

void Group::MissDeadline() {
  const bool matched = arrived_ == world_size_;
  RankSet late;
  for (int rank = 0; rank < world_size_; ++rank) {
    if (matched) {
      late[rank] = ReadySteps(rank) == finished_steps_;
    } else {
      late[rank] = formed_ ? requests_[rank] == nullptr : !present_[rank];
    }
  }
  const char* verb = "join";
  const char* advice = "start every rank, with the same ticket and group name";
  if (formed_) {
    verb = matched ? "hand over its data" : "arrive";
    advice = waits_for_gpu() ? "look for a stream that is stuck in earlier work"
                             : "look for a stuck or stopped process";
  }
  Fail(ErrorCode::kDeadlineExceeded, late,
       fmt::format("{} did not {} within {} s; {}, or raise the timeout", DescribeRanks(late), verb,
                   Seconds(timeout_), advice));
}

void Group::Fail(const Error& cause, bool quiet) {
  if (failed()) return;
  // A rank may reuse its buffers as soon as it sees the failure, so the engine stops first.
  if (!slice_.empty()) lane_->Cancel();
  slice_ = {};
  const Error& error = failure_.emplace(
      cause.code(), fmt::format("{}: {}", DescribePlace(), cause.what()), cause.ranks());
  closing_ = quiet;
  std::ranges::fill(requests_, nullptr);
  arrived_ = 0;
  deadline_ = kNever;
  for (const Member& member : members_) {
    if (member.port != nullptr) member.port->Fail(error);
  }
  if (!quiet) on_failure_(error);
}

std::string Group::DescribeRank(int rank) const {
  if (members_[rank].pid == 0) return fmt::format("rank {}", rank);
  return fmt::format("rank {} (pid {})", rank, members_[rank].pid);
}

std::string Group::DescribePlace() const {
  if (!formed_) return fmt::format("joining group {:?}", name_);
  const std::string kind =
      arrived_ == 0 ? "" : fmt::format(" ({})", requests_[first_rank_]->spec.kind);
  return fmt::format("operation {}{} of group {:?}", counts_.operations + 1, kind, name_);
}

GroupStatus Group::Status() const {
  GroupStatus status;
  status.name = name_;
  status.world_size = world_size_;
  status.counts = counts_;
  status.state = formed_ ? GroupState::kReady : GroupState::kForming;
  if (failure_) {
    status.state = closing_ ? GroupState::kClosing : GroupState::kFailed;
    status.error = failure_->message();
  }
  for (int rank = 0; rank < world_size_; ++rank) {
    if (!present_[rank]) continue;
    const Member& member = members_[rank];
    status.ranks.push_back({rank, member.pid, member.uid, requests_[rank] != nullptr,
                            member.staged_bytes, member.gpu});
  }
  return status;
}

}  // namespace gradbus::queue
