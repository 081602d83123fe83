#include "daemon/queue/group.h"

#include <algorithm>
#include <utility>

#include "daemon/plan/mismatch.h"

namespace gradbus::queue {

Group::Group(const JoinRequest& founder, uint32_t after, Setting setting, Time now)
    : name_(founder.group_name),
      setting_(std::move(setting)),
      founded_(now),
      roll_(founder.world_size, after) {}

void Group::Add(const JoinRequest& join, RankEndpoint& port, Time now) {
  try {
    roll_.Add(join, port);
  } catch (const Error& conflict) {
    if (!formed_ && !roll_.reforming() && !join.rejoin) Fail(conflict, now);
    throw Error(conflict.code(), fmt::format("joining group {:?}: {}", name_, conflict.what()),
                conflict.ranks());
  }
  SetDeadline(now, join.rejoin ? join.rejoin->timeout : join.timeout);
  if (roll_.awaited().none()) Form();
}

void Group::Form() {
  roll_.CloseRanks();
  bool far = false;
  for (int rank = 0; rank < roll_.world_size(); ++rank) far |= roll_[rank].far;
  Open(far ? setting_.convene(roll_) : nullptr);
}

void Group::Open(std::shared_ptr<Tie> tie) {
  const int world_size = roll_.world_size();
  if (tie) Bind(std::move(tie));
  formed_ = true;
  deadline_ = kNever;
  requests_.resize(world_size);
  host_lane_ = setting_.executors.host.OpenLane(setting_.tenant, world_size);
  gpu_lane_ = setting_.executors.gpu.OpenLane(setting_.tenant, world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    if (!roll_[rank].far) local_.push_back(rank);
    if (roll_[rank].port != nullptr)
      roll_[rank].port->Admit({rank, world_size, roll_.generation()});
  }
}

void Group::Remove(const RankEndpoint& port, const Departure& departure, Time now) {
  const int rank = roll_.RankOf(port);
  // Of a running group, each node reports its own ranks.
  if (!roll_.reforming() && !(formed_ && roll_[rank].far) && !ObeyVerdict(now)) {
    const bool gave_up = departure.kind == Departure::Kind::kGaveUp;
    Fail(Blame(gave_up ? ErrorCode::kDaemonLost : ErrorCode::kRankLost, rank, departure.cause), now,
         /*quiet=*/departure.kind == Departure::Kind::kLeft && formed_ && arrived_ == 0);
  }
  deserted_ = formed_;
  roll_.Remove(rank, departure);
}

void Group::Abort(const RankEndpoint& port, std::string_view cause, Time now) {
  const int rank = roll_.RankOf(port);
  if ((formed_ && roll_[rank].far) || ObeyVerdict(now)) return;
  Fail(Blame(ErrorCode::kAborted, rank, cause), now);
}

void Group::SetAsleep(bool asleep) const {
  for (int rank = 0; rank < roll_.world_size(); ++rank) {
    if (roll_[rank].port != nullptr) roll_[rank].port->SetAsleep(asleep);
  }
}

bool Group::Advance(Time now) {
  if (failed()) return false;
  if (ObeyVerdict(now)) return true;
  if (!formed_ && (roll_.awaited().none() || (now >= deadline_ && roll_.HasQuorum()))) {
    Form();
    return true;
  }
  try {
    if (crossing_ != nullptr) return AdvanceAcrossNodes(now) || InquireAfterDeadline(now);
    if (formed_ && AdvanceOperation(now)) return true;
  } catch (const Error& error) {
    Fail(error, now);
    return true;
  }
  if (now < deadline_) return false;
  MissDeadline(formed_ ? AwaitedHere() : roll_.awaited(), now);
  return true;
}

bool Group::AdvanceOperation(Time now) {
  // The next slice starts in the same turn, or a job would lose its place between any two.
  bool progressed = !slice_.empty() && FinishSlice(now);
  if (!slice_.empty()) return false;
  if (!matched()) progressed |= CollectRequests(now);
  if (!matched()) return progressed;
  if (plan_.steps().count() == 0) {
    Complete(now);
    return true;
  }
  if (!StartSlice(now)) return progressed;
  FinishSlice(now);
  return true;
}

bool Group::CollectRequests(Time now) {
  bool progressed = false;
  for (const int rank : local_) {
    if (requests_[rank] != nullptr) continue;
    const Request* request = nullptr;
    try {
      request = roll_[rank].port->Next();
    } catch (const Error& error) {
      throw Error(error.code(), fmt::format("{}: {}", roll_.Describe(rank), error.what()),
                  RankList::Of(OnlyRank(rank)));
    }
    if (request == nullptr) continue;
    Admit(rank, *request, now);
    progressed = true;
  }
  if (progressed && crossing_ == nullptr && arrived_ == local_.size() - 1) {
    roll_[std::ranges::find(requests_, nullptr) - requests_.begin()].port->ExpectLast();
  }
  return progressed;
}

void Group::Admit(int rank, const Request& request, Time now) {
  if (arrived_ == 0) {
    first_rank_ = rank;
    recorder_.Open(request.spec.kind, roll_.world_size(), now);
  }
  OpRecord& record = recorder_.current();
  if (request.gpu == kHost) record.arrivals[rank] = now;
  requests_[rank] = &request;
  plan::CheckMatch(first_rank_, *requests_[first_rank_], rank, request);
  if (request.gpu != kHost) roll_[rank].gpu = request.gpu;
  SetDeadline(now, request.timeout.count() != 0 ? request.timeout : roll_[rank].timeout);
  if (++arrived_ < local_.size()) return;
  plan_.Reset(request.spec, request.shapes, roll_.world_size(), setting_.staging);
  record.bytes = plan_.total_elements() * SizeOf(plan_.spec().input_type);
  lane_ = (request.gpu == kHost ? host_lane_ : gpu_lane_).get();
  finished_steps_ = 0;
  stats_ = {};
}

void Group::NoteStreams(Time now) {
  for (const int rank : local_) {
    Time& arrival = recorder_.current().arrivals[rank];
    if (arrival == kNever && roll_[rank].port->StreamArrived()) arrival = now;
  }
}

bool Group::StartSlice(Time now) {
  if (waits_for_gpu()) NoteStreams(now);
  uint64_t end = std::min(plan_.steps().count(), finished_steps_ + lane_->max_slice());
  for (const int rank : local_) end = std::min(end, ReadySteps(rank));
  if (end == finished_steps_) return false;
  if (finished_steps_ == 0) Begin();
  slice_ = {finished_steps_, end};
  slice_started_ = now;
  // Deadlines bound the wait for ranks. The engine's work ends by itself.
  deadline_ = kNever;
  lane_->Start(plan_, requests_, slice_);
  return true;
}

bool Group::FinishSlice(Time now) {
  if (!lane_->TryFinish(stats_)) return false;
  recorder_.current().engine += now - slice_started_;
  FinishSteps(std::exchange(slice_, {}).end, now);
  if (finished_steps_ == plan_.steps().count()) Complete(now);
  return true;
}

void Group::Begin() {
  for (const int rank : local_) {
    if (!roll_[rank].port->Begin()) throw Blame(ErrorCode::kDaemonLost, rank, kGaveUp.cause);
  }
}

void Group::FinishSteps(uint64_t steps, Time now) {
  finished_steps_ = steps;
  for (const int rank : local_) {
    if (requests_[rank]->staging != nullptr) roll_[rank].port->FinishSteps(steps);
  }
  deadline_ = now + timeout_;
}

uint64_t Group::ReadySteps(int rank) const {
  if (recorder_.current().arrivals[rank] == kNever) return finished_steps_;
  if (requests_[rank]->staging == nullptr) return plan_.steps().count();
  // A slice of half the slots leaves the rank the other half to work on meanwhile. A crossing hands
  // them back one by one.
  const uint64_t slots = setting_.staging.slots / (crossing_ != nullptr ? 1 : 2);
  return std::clamp(roll_[rank].port->StagedSteps(), finished_steps_, finished_steps_ + slots);
}

RankSet Group::AwaitedHere() const {
  RankSet awaited;
  if (!slice_.empty()) return awaited;
  for (const int rank : local_) {
    awaited[rank] =
        matched() ? finished_steps_ != plan_.steps().count() && ReadySteps(rank) == finished_steps_
                  : requests_[rank] == nullptr;
  }
  return awaited;
}

void Group::Complete(Time now) {
  const OpRecord& record = recorder_.current();
  counts_ += {1, record.bytes};
  recorder_.Close(plan_.spec(), stats_, now);
  for (const int rank : local_) {
    roll_[rank].staged_bytes += std::exchange(requests_[rank], nullptr)->staged_bytes;
    roll_[rank].port->Complete(stats_);
  }
  arrived_ = 0;
  deadline_ = kNever;

  // After the fences, so that no rank waits for the bookkeeping.
  const Time first = std::ranges::min(record.arrivals);
  for (int rank = 0; rank < roll_.world_size(); ++rank) {
    roll_[rank].lateness += record.arrivals[rank] - first;
    if (record.nonfinite_gradient && record.nonfinite_ranks[rank])
      ++roll_[rank].nonfinite_gradients;
  }
  setting_.on_success(record);
}

void Group::SetDeadline(Time now, Milliseconds timeout) {
  if (now + timeout >= deadline_) return;
  deadline_ = now + timeout;
  timeout_ = timeout;
}

void Group::MissDeadline(const RankSet& late, Time now) {
  const char* verb = "join";
  const char* advice = roll_.reforming() ? "have every survivor rejoin, and replace the others"
                                         : "start every rank, with the same ticket and group name";
  if (formed_) {
    verb = matched() && reach_ != Reach::kAgreeing ? "hand over its data" : "arrive";
    advice = waits_for_gpu() ? "look for a stream that is stuck in earlier work"
                             : "look for a stuck or stopped process";
  }
  Fail({ErrorCode::kDeadlineExceeded,
        fmt::format("{} did not {} within {} s; {}, or raise the timeout",
                    crossing_ != nullptr ? tie_->layout.Describe(late) : DescribeRanks(late), verb,
                    Seconds(timeout_), advice),
        RankList::Of(late)},
       now);
  roll_.Condemn(late);
}

Error Group::Blame(ErrorCode code, int rank, std::string_view cause) const {
  return {code, fmt::format("{} {}", roll_.Describe(rank), cause), RankList::Of(OnlyRank(rank))};
}

void Group::Fail(const Error& cause, Time now, bool quiet) {
  if (failed()) return;
  last_stall_ = CurrentStall();
  // A rank may reuse its buffers as soon as it sees the failure, so the engine stops first.
  if (!slice_.empty()) lane_->Cancel();
  slice_ = {};
  if (tie_ && tie_->report) tie_->report({cause, counts_.operations, quiet});
  Untie();
  const Error& error = failure_.emplace(
      cause.code(), fmt::format("{}: {}", DescribePlace(), cause.what()), cause.ranks());
  failed_at_ = now;
  closing_ = quiet;
  std::ranges::fill(requests_, nullptr);
  arrived_ = 0;
  deadline_ = kNever;
  for (int rank = 0; rank < roll_.world_size(); ++rank) {
    if (RankEndpoint* port = roll_[rank].port) quiet ? port->Close(error) : port->Fail(error);
  }
  if (!quiet) setting_.on_failure(error);
}

std::optional<Stall> Group::CurrentStall() const {
  if (!formed_) return Stall{.since = founded_, .awaited = roll_.awaited()};
  if (arrived_ == 0) return std::nullopt;
  const OpRecord& record = recorder_.current();
  Stall stall = {Stall::Stage::kArriving, record.number, record.kind, record.opened, AwaitedHere()};
  if (matched() && reach_ != Reach::kAgreeing) {
    stall.stage = stall.awaited.any() ? Stall::Stage::kHandingOver : Stall::Stage::kRunning;
  }
  if (crossing_ != nullptr && reach_ == Reach::kAgreeing) stall.awaited |= crossing_->Absent();
  return stall;
}

std::string Group::DescribePlace() const {
  const std::string generation =
      roll_.generation() == 1 ? "" : fmt::format(", generation {}", roll_.generation());
  if (!formed_) return fmt::format("joining group {:?}{}", name_, generation);
  const std::string kind = arrived_ == 0 ? "" : fmt::format(" ({})", recorder_.current().kind);
  return fmt::format("operation {}{} of group {:?}{}", counts_.operations + 1, kind, name_,
                     generation);
}

GroupStatus Group::Status(Detail detail) const {
  GroupStatus status;
  status.name = name_;
  status.generation = roll_.generation();
  status.world_size = roll_.world_size();
  status.counts = counts_;
  status.state = formed_ ? GroupState::kReady : GroupState::kForming;
  status.stall = failure_ ? last_stall_ : CurrentStall();
  status.first_nonfinite = recorder_.first_nonfinite();
  if (detail == Detail::kHistory) status.history = recorder_.History();
  if (failure_) {
    status.state = closing_ ? GroupState::kClosing : GroupState::kFailed;
    status.error = failure_->message();
    status.culprits = failure_->ranks().Listed();
    status.failed_at = failed_at_;
  }
  for (int rank = 0; rank < roll_.world_size(); ++rank) {
    const Roll::Member& member = roll_[rank];
    if (member.port == nullptr && !member.departure && !member.far) continue;
    status.ranks.push_back({rank, member.pid, member.uid, member.client,
                            formed_ && requests_[rank] != nullptr, member.staged_bytes, member.gpu,
                            member.departure, member.far, member.node.value_or(""),
                            member.port != nullptr ? member.port->Backlog() : 0, member.lateness,
                            member.nonfinite_gradients});
  }
  return status;
}

}  // namespace gradbus::queue
