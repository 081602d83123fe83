#include "daemon/cluster/rendezvous_client.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "daemon/cluster/group_connector.h"

namespace gradbus::cluster {
namespace {

// The session outlives the last rank by this much, so that its last messages arrive.
constexpr Milliseconds kLingerTime{1000};
// Stands for the server among those that answer a query.
constexpr uint64_t kServer = 1;

}  // namespace

RendezvousClient::RendezvousClient(Dependencies dependencies, std::string secret,
                                   const NetAddress& server)
    : Rendezvous(std::move(dependencies), std::move(secret)),
      session_(deps(), this->secret(), server,
               {std::bind_front(&RendezvousClient::OnSessionBegun, this),
                std::bind_front(&RendezvousClient::OnMessage, this),
                [this](const peer::AncestorLost& relay) { FailGroups(relay, /*all=*/false); },
                std::bind_front(&RendezvousClient::OnSessionEnded, this),
                [this](const Error& error) {
                  RefuseAll(Join::State::kUnsent, error.code(), error.message());
                }}) {}

uint64_t RendezvousClient::Add(const JoinRequest& join, GroupMember& member, uint64_t earlier,
                               Time now) {
  const Milliseconds timeout = join.rejoin ? join.rejoin->timeout : join.timeout;
  Join& added =
      joins_[++last_id_] = {{join, &member, now}, join.rejoin ? earlier : 0, now + timeout};
  if (connected()) SendJoin(last_id_, added);
  return last_id_;
}

void RendezvousClient::SendJoin(uint64_t id, Join& join) {
  join.state = Join::State::kSent;
  session_.Send(JoinMessage(id, join.earlier, join.pending.Resumed(Now())));
}

bool RendezvousClient::stranded() const {
  return std::ranges::any_of(
      joins_, [](const auto& each) { return each.second.state == Join::State::kUnsent; });
}

std::vector<PendingJoin> RendezvousClient::TakeJoins() {
  std::vector<PendingJoin> waiting;
  for (const auto& [id, join] : std::exchange(joins_, {})) {
    if (join.state == Join::State::kUnsent) waiting.push_back(join.pending);
  }
  return waiting;
}

void RendezvousClient::Search(bool searches) {
  searches_ = searches;
  if (!searches && joins_.empty()) Disconnect();
}

void RendezvousClient::Remove(uint64_t id, const Departure& departure, Time now) {
  const Join join = std::move(joins_.extract(id).mapped());
  // The queue comes first, so that the server hears of the group's failure before the departure.
  if (join.state == Join::State::kInstalled)
    deps().queue.Remove(*join.pending.member, departure, now);
  session_.Send(LeaveMessage(id, departure));
  last_departure_ = now;
}

void RendezvousClient::Abort(uint64_t id, const AbortRequest& request, Time now) {
  Join& join = joins_.at(id);
  if (join.state == Join::State::kInstalled) {
    deps().queue.Abort(*join.pending.member, request, now);
  } else if (join.state == Join::State::kUnsent) {
    RefuseAborted(join, request);
  } else if (join.state == Join::State::kSent) {
    join.abort = request;
    peer::PeerMessage message;
    message.mutable_abort()->set_member(id);
    message.mutable_abort()->set_reason(request.reason);
    message.mutable_abort()->set_code(static_cast<uint32_t>(request.code));
    session_.Send(message);
  }
}

void RendezvousClient::Refuse(Join& join, ErrorCode code, std::string_view cause) {
  join.state = Join::State::kRefused;
  join.pending.member->Fail(
      {code, fmt::format("joining group {:?}: {}", join.pending.request.group_name, cause)});
}

void RendezvousClient::RefuseAborted(Join& join, const AbortRequest& request) {
  Refuse(join, request.GroupCode(),
         fmt::format("rank {} {}", join.pending.request.rank, request.Describe()));
}

void RendezvousClient::RefuseAll(Join::State state, ErrorCode code, std::string_view cause) {
  for (auto& [id, join] : joins_) {
    if (join.state == state) Refuse(join, code, cause);
  }
}

Time RendezvousClient::IdleTime() const {
  if (!joins_.empty() || !connectors().empty()) return kNever;
  return connected() ? last_departure_ + kLingerTime : Time();
}

Time RendezvousClient::Tick(Time now) {
  Time next = ExpireJoins(now);
  const bool was_connected = connected();
  next = std::min(next, session_.Tick(now, /*wanted=*/next != kNever || searches_));
  // The joins of a session that has just ended need a server again.
  if (was_connected && !connected()) return now;
  next = std::min(next, reports().Tick(now));
  return searches_ || now >= IdleTime() ? next : std::min(next, IdleTime());
}

Time RendezvousClient::ExpireJoins(Time now) {
  Time next = kNever;
  for (auto& [id, join] : joins_) {
    if (join.state != Join::State::kUnsent) continue;
    if (now < join.connect_deadline) {
      next = std::min(next, join.connect_deadline);
      continue;
    }
    Refuse(join, ErrorCode::kDaemonUnavailable,
           fmt::format("node {:?} cannot reach the job's first daemon at {} ({}); start a rank "
                       "there, and check its --interface and the firewall, or if that node is "
                       "lost, set GRADBUS_RENDEZVOUS as the other daemons' logs say",
                       deps().options.node_name, ticket_address(), session_.finder().last_error()));
  }
  return next;
}

void RendezvousClient::Query(const peer::Query& query, ReportCollector::Callback done) {
  // The server has to hear from the other clients first.
  session_.Send(
      StartQuery(query, connected() ? std::unordered_set{kServer} : std::unordered_set<uint64_t>(),
                 2 * kReportTimeout, std::move(done)));
}

void RendezvousClient::OnSessionBegun() {
  for (auto& [id, join] : joins_) {
    if (join.state == Join::State::kUnsent) SendJoin(id, join);
  }
}

void RendezvousClient::OnMessage(const peer::PeerMessage& message) {
  switch (message.body_case()) {
    case peer::PeerMessage::kRefusal:
      if (const auto found = joins_.find(message.refusal().member());
          found != joins_.end() && found->second.state == Join::State::kSent) {
        found->second.pending.member->Fail(Read(message.refusal().failure()));
        found->second.state = Join::State::kRefused;
      }
      return;
    case peer::PeerMessage::kEvicted:
      if (const auto found = joins_.find(message.evicted().member()); found != joins_.end())
        found->second.pending.member->Evict(message.evicted().generation());
      return;
    case peer::PeerMessage::kGroupFormed:
      return OnGroupFormed(message.group_formed());
    case peer::PeerMessage::kGroupFailed:
      if (const auto found = connectors().find(message.group_failed().group());
          found != connectors().end()) {
        found->second->Fail(Read(message.group_failed()));
      }
      return;
    case peer::PeerMessage::kGroupClosed:
      return CloseConnector(message.group_closed().group());
    case peer::PeerMessage::kReport:
      Read(message.report().late_ranks());
      return reports().OnReport(kServer, message.report());
    default:
      Expect(message.has_query());
      return Answer(message.query(), [this](const peer::Report& report) {
        peer::PeerMessage answer;
        *answer.mutable_report() = report;
        session_.Send(answer);
      });
  }
}

void RendezvousClient::OnGroupFormed(const peer::GroupFormed& formed) {
  plan::Topology topology = Read(formed, deps().options.daemon);
  Expect(topology.here >= 0 && !connectors().contains(formed.group()));
  const Lineage lineage = Read(formed.lineage());
  deps().standbys.Add(Read(formed.standbys()));
  deps().standbys.publish();
  const RankSet own = topology.RanksOn(topology.here);
  Expect(own.count() <= kMaxRanksPerNode);
  std::vector<Join*> present;
  std::vector<queue::FormedRank> ranks;
  for (const int rank : Members(own)) {
    queue::FormedRank& formed_rank = ranks.emplace_back();
    if (const auto found = joins_.find(formed.members(rank)); found != joins_.end()) {
      Join& join = found->second;
      Expect(join.state == Join::State::kSent && std::ranges::count(present, &join) == 0);
      present.push_back(&join);
      formed_rank = {join.pending.request, join.pending.member};
    }
    // The group may have shrunk.
    formed_rank.join.rank = rank;
    formed_rank.join.world_size = topology.world_size();
    formed_rank.join.pid = topology.pids[rank];
  }

  const auto connector = OpenConnector(formed, std::move(topology), deps().standbys.own);
  if (present.empty()) {
    return connector->ReportFailure(
        {{ErrorCode::kRankLost,
          fmt::format("{} {}", connector->topology()->Describe(own), kVanished.cause),
          RankList::Of(own)}});
  }
  deps().queue.Install(ranks, formed.generation(), lineage, connector, Now());
  for (Join* join : present) {
    join->state = Join::State::kInstalled;
    if (join->abort) deps().queue.Abort(*join->pending.member, *join->abort, Now());
  }
}

void RendezvousClient::FailGroups(const peer::AncestorLost& lost, bool all) {
  for (const auto& [group, connector] : connectors()) {
    const int node = connector->NodeOf(lost.daemon());
    // A group that is finishing its last operations needs that daemon no more.
    if ((all || node >= 0) && !connector->remote_failure())
      connector->Fail(connector->LossOf(node, lost.name(), lost.cause()));
  }
}

void RendezvousClient::OnSessionEnded(const peer::AncestorLost& server) {
  FailGroups(server, /*all=*/true);
  for (auto& [id, join] : joins_) {
    if (join.state != Join::State::kSent) continue;
    if (join.abort) {
      RefuseAborted(join, *join.abort);
    } else if (!deps().standbys.addresses.empty()) {
      join.state = Join::State::kUnsent;
    }
  }
  RefuseAll(Join::State::kSent, ErrorCode::kDaemonLost,
            fmt::format("the job's first daemon, on node {}, {}; mend that and rejoin",
                        server.name(), server.cause()));
  CloseConnectors();
  reports().Forget(kServer);
}

void RendezvousClient::Disconnect() {
  CloseConnectors();
  session_.End();
  reports().EndAll();
}

}  // namespace gradbus::cluster
