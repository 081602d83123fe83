#include "daemon/cluster/rendezvous_server.h"

#include <algorithm>
#include <utility>

#include "daemon/auth/handshake.h"
#include "daemon/cluster/group_connector.h"

namespace gradbus::cluster {
namespace {

constexpr size_t kMaxRemoteMembers = size_t{64} * kMaxWorldSize;  // In all the groups of one job.
// How often a server without clients checks whether it still needs to listen.
constexpr Milliseconds kListenCheckInterval{250};
// A report is cut into parts with this many nodes' diagnoses, so that each fits in a message.
constexpr int kDiagnosesPerPart = 128;

}  // namespace

void RendezvousServer::RemoteMember::Fail(const Error& error) {
  if (!admitted) sessions.Send(session, RefusalMessage(id, error));
}

void RendezvousServer::RemoteMember::Evict(uint32_t generation) {
  peer::PeerMessage message;
  message.mutable_evicted()->set_member(id);
  message.mutable_evicted()->set_generation(generation);
  sessions.Send(session, message);
}

std::vector<ServerSessions::Session*> RendezvousServer::FormedGroup::Recipients() const {
  std::vector<Session*> recipients = sessions;
  std::erase(recipients, nullptr);
  return recipients;
}

RendezvousServer::RendezvousServer(Dependencies dependencies, std::string secret, uint32_t user,
                                   Bind bind)
    : Rendezvous(std::move(dependencies), std::move(secret)),
      user_(user),
      bind_(std::move(bind)),
      sessions_(deps(),
                {std::bind_front(&RendezvousServer::OnMessage, this),
                 std::bind_front(&RendezvousServer::OnSessionEnded, this),
                 [this](const Session& session) {
                   const auto first = members_.lower_bound({session.daemon, 0});
                   return (first != members_.end() && first->first.first == session.daemon) ||
                          std::ranges::any_of(groups_, [&](const auto& entry) {
                            return entry.second.nodes.contains(&session);
                          });
                 }}) {}

RendezvousServer::~RendezvousServer() {
  Disconnect();
  for (const auto& [daemon, session] : sessions_.all()) RemoveMembers(session);
}

void RendezvousServer::Disconnect() {
  groups_.clear();
  CloseConnectors();
  sessions_.Disconnect();
  reports().EndAll();
}

// A job on one node should open no port, but the server cannot know whether the ranks that it waits
// for use another daemon or are only late.
void RendezvousServer::ExpectPeers(const RendezvousAddress& rendezvous) {
  using enum RendezvousAddress::NodeSpan;
  const RendezvousAddress::NodeSpan span = rendezvous.node_span;
  // One group that may span nodes is enough to listen beyond loopback.
  if (!address_.empty() && !address_.loopback() && rendezvous.address.loopback()) return;
  if (address_ != rendezvous.address) listening_.reset();
  address_ = rendezvous.address;
  listen_delay_ = span == kSeveralNodes ? Milliseconds() : Milliseconds(250);
  if (span == kOneNode) listen_delay_ = std::chrono::seconds(10);
}

Time RendezvousServer::Tick(Time now) {
  for (const peer::PeerMessage& message : std::exchange(own_messages_, {}))
    OnGroupFailed(nullptr, message.group_failed());
  return std::min({sessions_.Tick(now), UpdateListening(now), reports().Tick(now)});
}

Time RendezvousServer::UpdateListening(Time now) {
  const Time forming = deps().queue.FormingSince(secret());
  const Time start = forming == kNever ? kNever : forming + listen_delay_;
  if (sessions_.empty() && now < start) {
    listening_.reset();
    port_.reset();
    return start;
  }
  try {
    if (!listening_) listening_.emplace(port_ = bind_(address_));
  } catch (const Error& error) {
    // This fails nobody, since all the job's ranks may yet turn out to be on this node.
    if (!std::exchange(warned_, true)) deps().warn(user_, error.message());
  }
  return sessions_.empty() ? now + kListenCheckInterval : kNever;
}

void RendezvousServer::OnMessage(Session& session, const peer::PeerMessage& message) {
  switch (message.body_case()) {
    case peer::PeerMessage::kJoin:
      return OnJoin(session, message.join());
    case peer::PeerMessage::kLeave:
      return RemoveMember(session, message.leave().member(), Read(message.leave()));
    case peer::PeerMessage::kAbort:
      if (const auto found = members_.find({session.daemon, message.abort().member()});
          found != members_.end()) {
        deps().queue.Abort(found->second,
                           {message.abort().reason().substr(0, kMaxNameBytes),
                            static_cast<ErrorCode>(message.abort().code())},
                           Now());
      }
      return;
    case peer::PeerMessage::kGroupFailed:
      return OnGroupFailed(&session, message.group_failed());
    case peer::PeerMessage::kReport:
      Expect(message.report().late_ranks_size() % 2 == 0);
      Read(message.report().late_ranks());
      return reports().OnReport(session.id, message.report());
    default:
      Expect(message.has_query());
      return OnQuery(session, message.query());
  }
}

void RendezvousServer::OnJoin(Session& session, const peer::Join& join) {
  const std::pair key = {session.daemon, join.member()};
  const auto earlier = members_.find({session.daemon, join.rejoin().earlier_member()});
  Expect(join.member() != 0 && !members_.contains(key));
  RemoteMember& member = members_.try_emplace(key, sessions_, session, join.member()).first->second;
  try {
    if (members_.size() > kMaxRemoteMembers) {
      Throw(ErrorCode::kResourceExhausted,
            "a job's groups may have {} ranks in all on other nodes; leave some",
            kMaxRemoteMembers);
    }
    JoinRequest request = Read(join);
    request.secret = secret();
    request.uid = user_;
    request.client = session.daemon;  // Two daemons may have one name.
    request.min_epoch = EpochNow();
    request.remote_node = session.name;
    deps().queue.Add(request, member, earlier != members_.end() ? &earlier->second : nullptr,
                     Now());
  } catch (const Error& error) {
    member.Fail(error);
    members_.erase(key);
  }
}

void RendezvousServer::RemoveMember(const Session& session, uint64_t id,
                                    const Departure& departure) {
  const auto found = members_.find({session.daemon, id});
  if (found == members_.end()) return;
  deps().queue.Remove(found->second, departure, Now());
  members_.erase(found);
}

void RendezvousServer::RemoveMembers(const Session& session) {
  for (auto next = members_.lower_bound({session.daemon, 0});
       next != members_.end() && next->first.first == session.daemon;) {
    RemoveMember(session, next++->first.second, kLostWithNode);
  }
}

std::shared_ptr<queue::RemoteLink> RendezvousServer::OnGroupFormed(
    const queue::MemberTable& members) {
  UpdateListening(Now());
  ChooseStandbys();
  FormedGroup& group = groups_[++last_group_];
  peer::PeerMessage message;
  peer::GroupFormed& formed = *message.mutable_group_formed();
  formed.set_group(last_group_);
  formed.set_generation(members.generation());
  Write(members.lineage(), *formed.mutable_lineage());
  Write(deps().standbys.addresses, *formed.mutable_standbys());
  formed.set_id(auth::RandomBytes(engine::Transport::kGroupIdBytes));
  Session own = {
      .daemon = deps().options.daemon,
      .name = DescribeNode(deps().options.node_name, port_ ? port_->address() : address_),
      .peer_port = port_ ? std::optional(port_->address()) : std::nullopt};
  Milliseconds timeout = deps().options.timeout;
  for (const auto& [rank, entry] : members.entries()) {
    const auto* remote = dynamic_cast<const RemoteMember*>(entry.member);
    Session* session = remote != nullptr ? &remote->session : nullptr;
    const auto [node, is_new] = group.nodes.try_emplace(session, group.unfailed);
    formed.add_nodes(node->second);
    formed.add_pids(entry.pid);
    formed.add_members(remote != nullptr ? remote->id : 0);
    if (!is_new) continue;
    ++group.unfailed;
    group.sessions.push_back(session);
    const Session& described = session != nullptr ? *session : own;
    formed.add_daemons(described.daemon);
    formed.add_names(described.name);
    formed.add_peer_ports(described.peer_port ? format_as(*described.peer_port) : "");
    if (session != nullptr) timeout = std::min(timeout, session->timeout);
  }
  group.failed.resize(group.unfailed);
  formed.set_timeout_ms(timeout.count());
  sessions_.Send(group.Recipients(), message);
  return OpenConnector(formed, Read(formed, own.daemon), port_);
}

void RendezvousServer::ChooseStandbys() {
  Standbys& standbys = deps().standbys;
  std::vector<NetAddress> chosen;
  for (const auto& [daemon, session] : sessions_.all()) {
    if (session.peer_port) chosen.push_back(*session.peer_port);
  }
  std::ranges::sort(chosen);
  if (standbys.own) chosen.insert(chosen.begin(), standbys.own->address());
  chosen.resize(std::min(chosen.size(), kMaxStandbys));
  standbys.Add(chosen);
  standbys.publish();
}

void RendezvousServer::FailGroups(const Error& cause) {
  for (auto next = groups_.begin(); next != groups_.end();) FailGroup((next++)->first, -1, {cause});
}

void RendezvousServer::SendToServer(const peer::PeerMessage& message) {
  own_messages_.push_back(message);
  deps().request_tick();
}

void RendezvousServer::OnGroupFailed(const Session* from, const peer::GroupFailed& failed) {
  const auto group = groups_.find(failed.group());
  if (group == groups_.end()) return;
  const auto node = group->second.nodes.find(from);
  const bool has_ranks = node != group->second.nodes.end();
  Expect(has_ranks || from == nullptr);
  FailGroup(failed.group(), has_ranks ? node->second : -1, Read(failed));
}

void RendezvousServer::FailGroup(uint64_t id, int node, const queue::GroupFailure& failure) {
  FormedGroup& group = groups_.at(id);
  if (node >= 0) {
    if (group.failed[node]) return;
    group.failed[node] = true;
    --group.unfailed;
  }
  if (failure.completed < group.completed) {
    group.completed = failure.completed;
    sessions_.Send(group.Recipients(), GroupFailedMessage(id, failure));
    connectors().at(id)->Fail(failure);
  }
  if (group.unfailed != 0) return;
  peer::PeerMessage message;
  message.mutable_group_closed()->set_group(id);
  sessions_.Send(group.Recipients(), message);
  groups_.erase(id);
  CloseConnector(id);
}

void RendezvousServer::OnSessionEnded(Session& session, const std::string& cause) {
  deps().request_tick();
  for (auto next = groups_.begin(); next != groups_.end();) {
    auto& [id, group] = *next++;
    const auto found = group.nodes.extract(&session);
    if (!found) continue;
    const int node = found.mapped();
    group.sessions[node] = nullptr;
    if (!group.failed[node])
      FailGroup(id, node, connectors().at(id)->LossOf(node, session.name, cause));
  }
  RemoveMembers(session);
  reports().Forget(session.id);
}

void RendezvousServer::OnQuery(const Session& session, const peer::Query& query) {
  Collect(query, &session,
          [this, daemon = session.daemon, session_id = session.id,
           id = query.id()](const peer::Report& report) {
            const auto requester = sessions_.all().find(daemon);
            if (requester == sessions_.all().end() || requester->second.id != session_id) return;
            peer::PeerMessage message;
            peer::Report& part = *message.mutable_report();
            part.set_query_id(id);
            for (const std::string& diagnosis : report.diagnoses()) {
              part.add_diagnoses(diagnosis);
              if (part.diagnoses_size() < kDiagnosesPerPart) continue;
              part.set_more(true);
              sessions_.Send(requester->second, message);
              part.clear_diagnoses();
            }
            part.set_more(false);
            *part.mutable_late_ranks() = report.late_ranks();
            sessions_.Send(requester->second, message);
          });
}

void RendezvousServer::Collect(const peer::Query& query, const Session* requester,
                               ReportCollector::Callback done) {
  if (query.has_late_ranks()) return CollectLateRanks(query, std::move(done));
  std::vector<Session*> others;
  for (auto& [daemon, session] : sessions_.all()) {
    if (&session != requester) others.push_back(&session);
  }
  Ask(others, query, std::move(done));
}

void RendezvousServer::CollectLateRanks(const peer::Query& query, ReportCollector::Callback done) {
  const std::pair key = {query.late_ranks().group(), query.late_ranks().operation()};
  std::vector<ReportCollector::Callback>& waiting = late_queries_[key];
  waiting.push_back(std::move(done));
  if (waiting.size() > 1) return;
  const auto group = groups_.find(key.first);
  Ask(group != groups_.end() ? group->second.Recipients() : std::vector<Session*>(), query,
      [this, key](const peer::Report& report) {
        // The ranges of neighbouring nodes join up.
        peer::Report merged;
        Write(RangesOf(SetOf(Read(report.late_ranks()))), *merged.mutable_late_ranks());
        const auto answered = late_queries_.extract(key);
        for (const ReportCollector::Callback& each : answered.mapped()) each(merged);
      });
}

void RendezvousServer::Ask(const std::vector<Session*>& sessions, const peer::Query& query,
                           ReportCollector::Callback done) {
  std::unordered_set<uint64_t> awaited;
  for (const Session* session : sessions) awaited.insert(session->id);
  sessions_.Send(sessions, StartQuery(query, std::move(awaited), kReportTimeout, std::move(done)));
}

}  // namespace gradbus::cluster
