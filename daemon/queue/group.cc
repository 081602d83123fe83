#include "daemon/queue/group.h"

#include <algorithm>
#include <utility>

namespace gradbus::queue {

Group::Group(const JoinRequest& first_join, uint32_t previous_generation, Dependencies dependencies,
             Time now)
    : name_(first_join.group_name),
      deps_(std::move(dependencies)),
      created_(now),
      members_(first_join.world_size, previous_generation) {}

void Group::Add(const JoinRequest& join, GroupMember& member, Time now) {
  try {
    members_.Add(join, member);
  } catch (const Error& conflict) {
    if (!members_.formed() && !members_.reforming() && !join.rejoin) Fail(conflict, now);
    throw Error(conflict.code(), fmt::format("joining group {:?}: {}", name_, conflict.what()),
                conflict.ranks());
  }
  if (RankEndpoint* endpoint = member.endpoint()) endpoint->ShareExchange(exchange_);
  const Milliseconds timeout = join.rejoin ? join.rejoin->timeout : join.timeout;
  join_limits_[join.rank] = {now + timeout, timeout};
  LimitJoin(now + timeout, timeout);
  if (members_.awaited().none() && members_.OutnumbersUnreachable()) Form();
}

void Group::LimitJoin(Time deadline, Milliseconds timeout) {
  if (deadline >= join_deadline_) return;
  join_deadline_ = deadline;
  join_timeout_ = timeout;
}

void Group::Eject(const RankSet& ranks) {
  members_.Eject(ranks);
  if (ranks.none()) return;
  join_deadline_ = kNever;
  for (const int rank : Members(members_.present()))
    LimitJoin(join_limits_.at(rank).first, join_limits_.at(rank).second);
}

void Group::Install(std::span<const FormedRank> ranks, const Lineage& lineage,
                    std::shared_ptr<RemoteLink> link, Time now) {
  for (const FormedRank& rank : ranks) members_.Set(rank.join, rank.member);
  members_.Install(lineage);
  Start(std::move(link));
  for (const FormedRank& rank : ranks) {
    if (rank.member == nullptr) Remove(rank.join.rank, kVanished, now);
  }
}

void Group::Form() {
  members_.Form();
  const bool any_remote = members_.local().size() != members_.entries().size();
  Start(any_remote ? deps_.on_formed(members_) : nullptr);
}

void Group::Start(std::shared_ptr<RemoteLink> link) {
  state_ = GroupState::kReady;
  deps_.on_start();
  join_limits_.clear();
  exchange_.reset();
  join_deadline_ = kNever;
  link_ = std::move(link);
  if (link_) {
    link_->Attach(*this);
    members_.SetTopology(link_->topology());
  }
  engine::InterNodeGroup* transport = link_ ? link_->transport() : nullptr;
  const auto on_success = [this](const OpRecord& record) {
    counts_ += {1, record.bytes};
    gpu_paths_ |= record.gpu.paths;
    deps_.on_success(record);
  };
  operations_.emplace(
      Operation::Dependencies{members_, recorder_, deps_.staging, deps_.tenant,
                              transport != nullptr ? link_.get() : nullptr, on_success},
      transport != nullptr ? engine::InterNodeGroup::kExecutors : kMaxGpuOpsInFlight,
      std::bind_front(&Group::CreateExecutors, this, transport));
  engine::MessageLink* message_link = transport != nullptr ? transport->message_link() : nullptr;
  if (message_link != nullptr || std::cmp_equal(members_.local().size(), members_.world_size())) {
    router_.emplace(
        Router::Dependencies{members_,
                             {deps_.staging, deps_.tenant, deps_.engines.gpu, message_link},
                             [this](const OpRecord& record) {
                               message_counts_ += {1, record.bytes};
                               gpu_paths_ |= record.gpu.paths;
                               deps_.on_success(record);
                             }});
  }
  for (const auto& [rank, entry] : members_.entries()) {
    if (!link_ && entry.endpoint != nullptr) entry.endpoint->AllowExchange();
    if (entry.member != nullptr)
      entry.member->Admit({rank, members_.world_size(), members_.generation()}, members_.lineage());
  }
}

Operation::Executors Group::CreateExecutors(engine::InterNodeGroup* transport, size_t index) {
  if (transport != nullptr) return {transport->executor(index), transport->executor(index)};
  engine::GroupExecutor& host = *executors_.emplace_back(deps_.engines.host.CreateExecutor());
  return {host, *executors_.emplace_back(deps_.engines.gpu.CreateExecutor())};
}

void Group::Remove(int rank, const Departure& departure, Time now) {
  // Once a group has formed, each node reports its own ranks.
  const bool reported_elsewhere = members_.formed() && members_[rank].remote;
  if (!members_.reforming() && !reported_elsewhere) {
    const bool orderly = departure.kind == Departure::Kind::kLeft && BetweenOperations();
    const bool gave_up = departure.kind == Departure::Kind::kGaveUp;
    const Error cause = members_.Blame(gave_up ? ErrorCode::kDaemonLost : ErrorCode::kRankLost,
                                       rank, departure.cause);
    if (!ended() && !ApplyRemoteFailure(now))
      End(orderly ? GroupState::kClosing : GroupState::kFailed, cause, now);
    try {
      if (router_) router_->Remove(rank, cause);
    } catch (const Error& error) {
      FailMessages(error, now);
    }
  }
  members_.Remove(rank, departure);
}

void Group::Abort(int rank, ErrorCode code, std::string_view cause, Time now) {
  if (members_.formed() && members_[rank].remote) return;
  ApplyRemoteFailure(now);
  const Error error = members_.Blame(code, rank, cause);
  // A rank that passes on a loss is not at fault, and a group that shrinks must not drop it.
  Fail(IsLoss(code) ? Error(code, error.message()) : error, now);
}

void Group::SetAsleep(bool asleep) const {
  for (const MemberTable::Entry* entry : members_.local()) {
    if (entry->endpoint != nullptr) entry->endpoint->SetAsleep(asleep);
  }
}

bool Group::Advance(Time now) {
  if (state_ == GroupState::kForming) return AdvanceJoin(now);
  try {
    // Messages come first, since the last packets of a node may arrive with its failure.
    const bool advanced = router_ && AdvanceMessages(now);
    return ApplyRemoteFailure(now) || (operations_ && operations_->Advance(now)) || advanced;
  } catch (const Error& error) {
    Fail(error, now);
  } catch (const std::bad_alloc&) {
    Fail({ErrorCode::kResourceExhausted, "gradbusd ran out of memory; raise its limit"}, now);
  }
  return true;
}

bool Group::AdvanceMessages(Time now) try {
  // NOLINTBEGIN(bugprone-unchecked-optional-access): the caller has checked.
  const bool advanced = router_->Advance(now);
  // While the group is ready, the link reports the same failure, and knows when it may apply.
  if (state_ != GroupState::kClosing || !router_->remote_failure()) return advanced;
  Fail(Error(*router_->remote_failure()), now);
  // NOLINTEND(bugprone-unchecked-optional-access)
  return true;
} catch (const Error& error) {
  FailMessages(error, now);
  return true;
}

bool Group::AdvanceJoin(Time now) {
  const RankSet late = members_.awaited();
  if (now >= join_deadline_)
    join_deadline_ += members_.TakeStoppedTime(members_.present(), created_, now);
  const bool overdue = now >= join_deadline_;
  if ((late.none() || (overdue && members_.HasQuorum())) && members_.OutnumbersUnreachable()) {
    Form();
    return true;
  }
  if (!overdue) return false;
  Fail(JoinFailure(), now);
  members_.MarkTimedOut(late);
  return true;
}

Error Group::JoinFailure() const {
  const RankSet late = members_.awaited();
  if (late.any() && (members_.OutnumbersUnreachable() || !members_.at_standby())) {
    return {ErrorCode::kDeadlineExceeded,
            fmt::format("{} did not join within {} s; {}, or raise the timeout",
                        DescribeRanks(late), Seconds(join_timeout_),
                        members_.reforming()
                            ? "have every survivor rejoin, and replace the others"
                            : "start every rank, with the same ticket, job key and group name"),
            RankList::Of(late)};
  }
  const RankSet absent = AllRanks(members_.world_size()) & ~members_.present();
  return {members_.at_standby() ? ErrorCode::kDaemonUnavailable : ErrorCode::kDeadlineExceeded,
          fmt::format("{}only {} came within {} s, which is no majority, and the others may go on "
                      "behind a cut link; mend the link, or replace the lost ranks instead",
                      members_.at_standby() ? "cannot reach the job's first daemon, and " : "",
                      DescribeRanks(members_.present()), Seconds(join_timeout_)),
          RankList::Of(absent)};
}

RankSet Group::LateRanks(uint64_t operation) const {
  return operations_ && operation > counts_.operations ? operations_->current().LateRanks()
                                                       : RankSet();
}

bool Group::ApplyRemoteFailure(Time now) {
  if (!link_ || !operations_) return false;
  const std::optional<GroupFailure> failure = link_->remote_failure();
  if (!failure || (counts_.operations < failure->completed && !members_.local().empty()))
    return false;
  End(failure->orderly && BetweenOperations() ? GroupState::kClosing : GroupState::kFailed,
      failure->cause, now);
  return true;
}

void Group::End(GroupState state, const Error& cause, Time now) {
  if (!ended()) return Conclude(state, cause, DescribeProgress(), now);
  if (!router_) return;
  router_->open_messages() != 0 ? FailMessages(cause, now) : CloseMessages(cause);
}

void Group::FailMessages(const Error& cause, Time now) {
  Conclude(GroupState::kFailed, cause, DescribeGroup(), now);
}

void Group::Conclude(GroupState state, const Error& cause, const std::string& context, Time now) {
  const Error error(cause.code(), fmt::format("{}: {}", context, cause.what()), cause.ranks());
  const bool orderly = state == GroupState::kClosing;
  if (link_ && !ended()) link_->ReportFailure({cause, counts_.operations, orderly});
  outcome_ = {error, now, ended() ? std::nullopt : CurrentStall()};
  state_ = state;
  exchange_.reset();
  join_deadline_ = kNever;
  // A rank may reuse its buffers as soon as it sees the failure, so the executors stop first.
  operations_.reset();
  if (router_ && !orderly) router_->ReportFailure(cause);
  if (router_ && orderly) router_->ExpectDepartures();
  if (!router_ || !orderly) Stop();
  for (const auto& [rank, entry] : members_.entries()) {
    if (entry.member != nullptr) orderly ? entry.member->Close(error) : entry.member->Fail(error);
  }
  if (!orderly) deps_.on_failure(error);
}

void Group::CloseMessages(const Error& cause) {
  router_->ReportFailure(cause);  // NOLINT(bugprone-unchecked-optional-access)
  Stop();
  const Error error(cause.code(), fmt::format("{}: {}", DescribeGroup(), cause.what()),
                    cause.ranks());
  for (const MemberTable::Entry* entry : members_.local()) {
    if (entry->endpoint != nullptr) entry->endpoint->Fail(error);
  }
}

void Group::Stop() {
  operations_.reset();
  router_.reset();
  if (link_) std::exchange(link_, nullptr)->Detach();
}

std::optional<Stall> Group::CurrentStall() const {
  if (operations_) return operations_->current().CurrentStall();
  return Stall{.since = created_, .awaited = members_.awaited()};
}

std::string Group::DescribeGroup() const {
  return fmt::format(
      "group {:?}{}", name_,
      members_.generation() == 1 ? "" : fmt::format(", generation {}", members_.generation()));
}

std::string Group::DescribeProgress() const {
  if (!members_.formed()) return "joining " + DescribeGroup();
  const std::string kind = !operations_ || BetweenOperations()
                               ? ""
                               : fmt::format(" ({})", operations_->current().kind());
  return fmt::format("operation {}{} of {}", counts_.operations + 1, kind, DescribeGroup());
}

GroupStatus Group::Status(Detail detail) const {
  GroupStatus status;
  status.name = name_;
  status.generation = members_.generation();
  status.world_size = members_.world_size();
  status.counts = counts_;
  status.gpu_paths = gpu_paths_;
  status.messages = message_counts_;
  if (router_) {
    status.open_messages = router_->open_messages();
    status.awaited_messages = router_->Awaited();
  }
  status.state = state_;
  status.stall = outcome_ ? outcome_->stall : CurrentStall();
  status.first_nonfinite = recorder_.first_nonfinite();
  if (detail == Detail::kHistory) status.history = recorder_.History();
  if (outcome_) {
    status.error = outcome_->error.message();
    status.culprits = outcome_->error.ranks().Listed();
    status.failed_at = outcome_->when;
  }
  ListRanks(detail, status);
  return status;
}

void Group::ListRanks(Detail detail, GroupStatus& status) const {
  status.topology = members_.topology();
  const int world_size = members_.world_size();
  RankSet listed = world_size <= kMaxReportedRanks ? AllRanks(world_size) : status.culprits;
  for (const MemberTable::Entry* entry : members_.local()) listed.set(entry->rank);
  const bool knows_all = members_.entries().size() > members_.local().size() || !status.topology;
  status.unlisted_ranks =
      static_cast<int>(((knows_all ? members_.present() : AllRanks(world_size)) & ~listed).count());
  size_t local_index = 0;
  for (const int rank : Members(listed & AllRanks(world_size))) {
    const auto found = members_.entries().find(rank);
    if (found == members_.entries().end()) {
      if (status.topology) status.ranks.push_back(RankStatus::OnOtherNode(*status.topology, rank));
      continue;
    }
    const MemberTable::Entry& entry = found->second;
    RankStatus& copy = status.ranks.emplace_back(entry);
    copy.waiting =
        operations_ && !entry.remote && operations_->current().HasRequestOf(local_index++);
    if (detail == Detail::kHistory && entry.member != nullptr)
      copy.location = entry.member->Location();
    copy.queued = entry.endpoint != nullptr ? entry.endpoint->Backlog() : 0;
  }
}

}  // namespace gradbus::queue
