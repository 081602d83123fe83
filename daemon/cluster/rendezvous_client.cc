#include "daemon/cluster/rendezvous_client.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "daemon/cluster/group_connector.h"

namespace gradbus::cluster {
namespace {

// The stream outlives the last rank by this much, so that its last messages arrive.
constexpr Milliseconds kLingerTime{1000};
// One failed handshake proves nothing, since the server may have been closing its port or dying.
constexpr int kMaxFailedHandshakes = 5;

}  // namespace

RendezvousClient::RendezvousClient(Dependencies dependencies, std::string secret,
                                   const NetAddress& server)
    : Rendezvous(std::move(dependencies), std::move(secret)),
      server_(server),
      probe_(deps().network, server) {}

uint64_t RendezvousClient::Add(const JoinRequest& join, GroupMember& member, uint64_t earlier,
                               Time now) {
  const Milliseconds timeout = join.rejoin ? join.rejoin->timeout : join.timeout;
  Join& added = joins_[++last_id_] = {join, &member, join.rejoin ? earlier : 0, now + timeout};
  if (earlier != 0 && added.request.rejoin && joins_.at(earlier).state == Join::State::kInstalled)
    added.request.rejoin->lost |= deps().queue.Supersede(*joins_.at(earlier).member, now);
  if (welcomed_) SendJoin(last_id_, added);
  return last_id_;
}

void RendezvousClient::SendJoin(uint64_t id, Join& join) {
  join.state = Join::State::kSent;
  stream_->Send(JoinMessage(id, join.earlier, join.request));
}

void RendezvousClient::Remove(uint64_t id, const Departure& departure, Time now) {
  const Join join = std::move(joins_.extract(id).mapped());
  // The queue comes first, so that the server hears of the group's failure before the departure.
  if (join.state == Join::State::kInstalled) deps().queue.Remove(*join.member, departure, now);
  if (welcomed_) stream_->Send(LeaveMessage(id, departure));
  last_departure_ = now;
}

void RendezvousClient::Abort(uint64_t id, const AbortRequest& request, Time now) {
  Join& join = joins_.at(id);
  if (join.state == Join::State::kInstalled) {
    deps().queue.Abort(*join.member, request, now);
  } else if (join.state == Join::State::kUnsent) {
    Refuse(join, request.GroupCode(),
           fmt::format("rank {} {}", join.request.rank, request.Describe()));
  } else if (join.state == Join::State::kSent) {
    join.abort = request;
    peer::PeerMessage message;
    message.mutable_abort()->set_member(id);
    message.mutable_abort()->set_reason(request.reason);
    message.mutable_abort()->set_code(static_cast<uint32_t>(request.code));
    stream_->Send(message);
  }
}

void RendezvousClient::Refuse(Join& join, ErrorCode code, std::string_view cause) {
  join.state = Join::State::kRefused;
  join.member->Fail({code, fmt::format("joining group {:?}: {}", join.request.group_name, cause)});
}

void RendezvousClient::RefuseAll(Join::State state, ErrorCode code, std::string_view cause) {
  for (auto& [id, join] : joins_) {
    if (join.state == state) Refuse(join, code, cause);
  }
}

std::vector<PeerStream*> RendezvousClient::Streams() const {
  if (!welcomed_) return {};
  return {stream_.get()};
}

Time RendezvousClient::IdleTime() const {
  if (!joins_.empty() || !connectors().empty()) return kNever;
  return welcomed_ ? last_departure_ + kLingerTime : Time();
}

Time RendezvousClient::Tick(Time now) {
  const Time next = std::min(welcomed_ ? kNever : ConnectToServer(now), IdleTime());
  return stream_ ? std::min(next, stream_->Tick(now)) : next;
}

Time RendezvousClient::ConnectToServer(Time now) {
  Time deadline = kNever;
  for (auto& [id, join] : joins_) {
    if (join.state != Join::State::kUnsent) continue;
    if (now < join.connect_deadline) {
      deadline = std::min(deadline, join.connect_deadline);
      continue;
    }
    Refuse(join, ErrorCode::kDaemonUnavailable,
           fmt::format("node {:?} cannot reach the job's first daemon at {} ({}); start a rank "
                       "there, and check its --interface and the firewall",
                       deps().options.node_name, server_, probe_.last_error()));
  }
  if (deadline == kNever || stream_) return deadline;
  if (!probe_.Poll(now)) return std::min(deadline, probe_.next_poll());
  stream_ = deps().network.OpenStream(server_);
  stream_->Listen({std::bind_front(&RendezvousClient::OnMessage, this),
                   std::bind_front(&RendezvousClient::OnLoss, this)});
  SendHello();
  return deadline;
}

void RendezvousClient::SendHello() {
  const Options& options = deps().options;
  interface_ = InterfaceFor(server_).value_or(NetworkInterface());
  peer::PeerMessage message;
  peer::Hello& hello = *message.mutable_hello();
  hello.set_secret(secret());
  hello.set_daemon(options.daemon);
  hello.set_name(options.node_name);
  hello.set_address(interface_.address.host);
  hello.set_timeout_ms(options.timeout.count());
  *hello.mutable_version() = OwnVersion();
  stream_->Send(message);
}

void RendezvousClient::OnMessage(const peer::PeerMessage& message) try {
  deps().request_tick();
  if (!welcomed_) return OnFirstMessage(message);
  const auto find_connector = [this](uint64_t group) {
    const auto found = connectors().find(group);
    return found == connectors().end() ? nullptr : found->second;
  };
  switch (message.body_case()) {
    case peer::PeerMessage::kRefusal:
      if (const auto found = joins_.find(message.refusal().member());
          found != joins_.end() && found->second.state == Join::State::kSent) {
        found->second.member->Fail(Read(message.refusal().failure()));
        found->second.state = Join::State::kRefused;
      }
      return;
    case peer::PeerMessage::kGroupFormed:
      return OnGroupFormed(message.group_formed());
    case peer::PeerMessage::kTransportAddresses:
      if (const auto connector = find_connector(message.transport_addresses().group()))
        connector->Connect(message.transport_addresses());
      return;
    case peer::PeerMessage::kGroupFailed:
      if (const auto connector = find_connector(message.group_failed().group()))
        connector->Fail(Read(message.group_failed()));
      return;
    case peer::PeerMessage::kGroupClosed:
      server_nodes_.erase(message.group_closed().group());
      return CloseConnector(message.group_closed().group());
    default:
      return OnQueryMessage(*stream_, message);
  }
} catch (const Error& error) {
  OnLoss(error.message());
}

void RendezvousClient::OnFirstMessage(const peer::PeerMessage& message) {
  Expect(message.has_welcome() || message.has_refusal());
  failed_handshakes_ = 0;
  const peer::Welcome& welcome = message.welcome();
  try {
    if (message.has_refusal()) throw Read(message.refusal().failure());
    CheckVersion(welcome.version(), welcome.name(), deps().options.node_name);
  } catch (const Error& error) {
    // Any other refusal is retried, since a restarted server learns the secret again from its
    // ranks.
    if (error.code() == ErrorCode::kUnsupported)
      RefuseAll(Join::State::kUnsent, error.code(), error.message());
    return HangUp(error.message());
  }
  welcomed_ = true;
  server_name_ = DescribeNode(welcome.name(), server_);
  stream_->set_timeout(std::min(deps().options.timeout, ReadTimeout(welcome.timeout_ms())));
  for (auto& [id, join] : joins_) {
    if (join.state == Join::State::kUnsent) SendJoin(id, join);
  }
}

void RendezvousClient::OnGroupFormed(const peer::GroupFormed& formed) {
  const plan::Topology topology = Read(formed);
  Expect(!connectors().contains(formed.group()));
  std::vector<Join*> present;
  std::vector<queue::FormedRank> ranks(formed.ranks_size());
  int server_node = -1;
  for (int rank = 0; rank < formed.ranks_size(); ++rank) {
    const int node = topology.node_of[rank];
    if (formed.ranks(rank).member() == 0) server_node = node;
    if (node != topology.here) {
      ranks[rank].join.remote_node = topology.names[node];
    } else if (const auto found = joins_.find(formed.ranks(rank).member()); found != joins_.end()) {
      Join& join = found->second;
      Expect(join.state == Join::State::kSent && std::ranges::count(present, &join) == 0);
      present.push_back(&join);
      ranks[rank] = {join.request, join.member};
    }
    // The group may have shrunk.
    ranks[rank].join.rank = rank;
    ranks[rank].join.world_size = formed.ranks_size();
    ranks[rank].join.pid = formed.ranks(rank).pid();
  }

  server_nodes_[formed.group()] = server_node;
  const auto connector =
      OpenConnector(formed.group(), topology, interface_.name, stream_->timeout());
  if (present.empty()) {
    const RankSet own = topology.RanksOn(topology.here);
    return connector->ReportFailure(
        {{ErrorCode::kRankLost, fmt::format("{} {}", topology.Describe(own), kVanished.cause),
          RankList::Of(own)}});
  }
  deps().queue.Install(ranks, formed.generation(), connector, Now());
  for (Join* join : present) {
    join->state = Join::State::kInstalled;
    if (join->abort) deps().queue.Abort(*join->member, *join->abort, Now());
  }
}

void RendezvousClient::OnLoss(const std::string& cause) {
  deps().request_tick();
  if (!welcomed_ && ++failed_handshakes_ == kMaxFailedHandshakes) {
    failed_handshakes_ = 0;
    RefuseAll(
        Join::State::kUnsent, ErrorCode::kUnsupported,
        fmt::format("what listens at {} {}; give every gradbusd --tls-cert, --tls-key and "
                    "--tls-ca of one authority, or none, and keep other programs off that port",
                    server_, cause));
  }
  for (const auto& [group, connector] : connectors()) {
    // A group that is finishing its last operations needs the server no more.
    if (!connector->remote_failure())
      connector->Fail(connector->LossOf(server_nodes_.at(group), server_name_, cause));
  }
  RefuseAll(Join::State::kSent, ErrorCode::kDaemonLost,
            fmt::format("the job's first daemon, on node {}, {}; mend that and rejoin",
                        server_name_, cause));
  HangUp(cause);
}

void RendezvousClient::HangUp(std::string cause) {
  CloseConnectors();
  server_nodes_.clear();
  welcomed_ = false;
  if (const auto stream = std::move(stream_)) deps().reports.Forget(*stream);
  probe_.Fail(std::move(cause), Now());
}

}  // namespace gradbus::cluster
