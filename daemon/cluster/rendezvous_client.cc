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
    : Rendezvous(std::move(dependencies), std::move(secret)) {
  candidates_.emplace_back(deps().network, server);
}

uint64_t RendezvousClient::Add(const JoinRequest& join, GroupMember& member, uint64_t earlier,
                               Time now) {
  const Milliseconds timeout = join.rejoin ? join.rejoin->timeout : join.timeout;
  Join& added =
      joins_[++last_id_] = {{join, &member, now}, join.rejoin ? earlier : 0, now + timeout};
  if (stream_) SendJoin(last_id_, added);
  return last_id_;
}

void RendezvousClient::SendJoin(uint64_t id, Join& join) {
  join.state = Join::State::kSent;
  stream_->Send(JoinMessage(id, join.earlier, join.pending.Resumed(Now())));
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
  if (!searches && joins_.empty()) HangUp();
}

void RendezvousClient::Remove(uint64_t id, const Departure& departure, Time now) {
  const Join join = std::move(joins_.extract(id).mapped());
  // The queue comes first, so that the server hears of the group's failure before the departure.
  if (join.state == Join::State::kInstalled)
    deps().queue.Remove(*join.pending.member, departure, now);
  if (stream_) stream_->Send(LeaveMessage(id, departure));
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
    stream_->Send(message);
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

std::vector<PeerStream*> RendezvousClient::Streams() const {
  if (!stream_) return {};
  return {stream_.get()};
}

Time RendezvousClient::IdleTime() const {
  if (!joins_.empty() || !connectors().empty()) return kNever;
  return stream_ ? last_departure_ + kLingerTime : Time();
}

Time RendezvousClient::Tick(Time now) {
  const Time next = stream_ ? stream_->Tick(now) : ConnectToServer(now);
  return searches_ || now >= IdleTime() ? next : std::min(next, IdleTime());
}

Time RendezvousClient::ConnectToServer(Time now) {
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
                       deps().options.node_name, ticket_address(),
                       candidates_.front().probe.last_error()));
  }
  const bool wanted = next != kNever || searches_;
  UpdateCandidates();
  for (Candidate& candidate : candidates_) {
    if (wanted && !candidate.stream && candidate.probe.Poll(now)) SendHello(candidate);
    if (candidate.stream) {
      next = std::min(next, candidate.stream->Tick(now));
    } else if (wanted) {
      next = std::min(next, candidate.probe.next_poll());
    }
  }
  return next;
}

void RendezvousClient::UpdateCandidates() {
  const Standbys& standbys = deps().standbys;
  candidates_.remove_if([&](const Candidate& each) {
    return &each != &candidates_.front() &&
           (std::ranges::count(standbys.addresses, each.address) == 0 ||
            !standbys.GoesBeforeOwn(each.address));
  });
  for (const NetAddress& address : standbys.addresses) {
    if (standbys.GoesBeforeOwn(address) &&
        std::ranges::count(candidates_, address, &Candidate::address) == 0) {
      candidates_.emplace_back(deps().network, address);
    }
  }
}

void RendezvousClient::SendHello(Candidate& candidate) try {
  candidate.handshake = {Handshake::CreateNonce(), ""};
  candidate.stream = deps().network.OpenStream(candidate.address);
  candidate.stream->Listen(
      {std::bind_front(&RendezvousClient::OnAnswer, this, std::ref(candidate)),
       std::bind_front(&RendezvousClient::OnNoAnswer, this, std::ref(candidate))});
  candidate.interface = InterfaceFor(candidate.address).value_or(NetworkInterface());
  const std::string& host = candidate.interface.address.host;
  if (!host.empty()) deps().standbys.reserve(host);

  const Options& options = deps().options;
  peer::PeerMessage message;
  peer::Hello& hello = *message.mutable_hello();
  hello.set_nonce(candidate.handshake.client_nonce);
  hello.set_daemon(options.daemon);
  hello.set_name(options.node_name);
  hello.set_address(host);
  hello.set_timeout_ms(options.timeout.count());
  if (const auto& own = deps().standbys.own) hello.set_standby(format_as(own->address()));
  *hello.mutable_version() = OwnVersion();
  candidate.stream->Send(message);
} catch (const Error& error) {
  Drop(candidate, error.message());
}

void RendezvousClient::OnMessage(const peer::PeerMessage& message) try {
  deps().request_tick();
  const auto find_connector = [this](uint64_t group) {
    const auto found = connectors().find(group);
    return found == connectors().end() ? nullptr : found->second;
  };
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

void RendezvousClient::OnChallenge(Candidate& candidate, const peer::Challenge& challenge) try {
  Expect(std::exchange(candidate.handshake.server_nonce, challenge.nonce()).empty());
  peer::PeerMessage message;
  message.mutable_proof()->set_hmac(candidate.handshake.Prove(Handshake::Role::kClient, secret()));
  candidate.stream->Send(message);
} catch (const Error& error) {
  OnNoAnswer(candidate, error.message());
}

void RendezvousClient::OnAnswer(Candidate& candidate, const peer::PeerMessage& message) {
  deps().request_tick();
  if (message.has_challenge()) return OnChallenge(candidate, message.challenge());
  if (!message.has_welcome() && !message.has_refusal())
    return OnNoAnswer(candidate, "sent what this gradbusd cannot read");
  candidate.failed_handshakes = 0;
  const peer::Welcome& welcome = message.welcome();
  try {
    if (message.has_refusal()) throw Read(message.refusal().failure());
    CheckVersion(welcome.version(), welcome.name(), deps().options.node_name);
    if (!candidate.handshake.Verify(Handshake::Role::kServer, secret(), welcome.proof().hmac()))
      Throw(ErrorCode::kInvalidArgument, "what listens there does not hold the job's ticket");
    deps().standbys.Add(Read(welcome.standbys()));
  } catch (const Error& error) {
    // Any other refusal is retried, since a restarted server learns the secret again from its
    // ranks.
    if (error.code() == ErrorCode::kUnsupported && candidates_.size() == 1)
      RefuseAll(Join::State::kUnsent, error.code(), error.message());
    return Drop(candidate, error.message());
  }
  stream_ = std::move(candidate.stream);
  stream_->Listen({std::bind_front(&RendezvousClient::OnMessage, this),
                   std::bind_front(&RendezvousClient::OnLoss, this)});
  stream_->set_timeout(std::min(deps().options.timeout, ReadTimeout(welcome.timeout_ms())));
  interface_ = candidate.interface;
  deps().standbys.server_lost = &candidate != &candidates_.front();
  server_name_ = DescribeNode(welcome.name(), candidate.address);
  for (Candidate& each : candidates_) {
    each.stream.reset();
    each.probe.Reset();
  }
  for (auto& [id, join] : joins_) {
    if (join.state == Join::State::kUnsent) SendJoin(id, join);
  }
}

void RendezvousClient::OnNoAnswer(Candidate& candidate, const std::string& cause) {
  deps().request_tick();
  if (++candidate.failed_handshakes >= kMaxFailedHandshakes && candidates_.size() == 1) {
    candidate.failed_handshakes = 0;
    RefuseAll(
        Join::State::kUnsent, ErrorCode::kUnsupported,
        fmt::format("what listens at {} {}; give every gradbusd --tls-cert, --tls-key and "
                    "--tls-ca of one authority, or none, and keep other programs off that port",
                    candidate.address, cause));
  }
  Drop(candidate, cause);
}

void RendezvousClient::Drop(Candidate& candidate, std::string cause) {
  candidate.probe.Fail(std::move(cause), Now());
  candidate.stream.reset();
}

void RendezvousClient::OnGroupFormed(const peer::GroupFormed& formed) {
  const plan::Topology topology = Read(formed);
  Expect(!connectors().contains(formed.group()));
  const Lineage lineage = Read(formed.lineage());
  deps().standbys.Add(Read(formed.standbys()));
  deps().standbys.publish();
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
      ranks[rank] = {join.pending.request, join.pending.member};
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
  deps().queue.Install(ranks, formed.generation(), lineage, connector, Now());
  for (Join* join : present) {
    join->state = Join::State::kInstalled;
    if (join->abort) deps().queue.Abort(*join->pending.member, *join->abort, Now());
  }
}

void RendezvousClient::OnLoss(const std::string& cause) {
  deps().request_tick();
  deps().standbys.server_lost = true;
  for (const auto& [group, connector] : connectors()) {
    // A group that is finishing its last operations needs the server no more.
    if (!connector->remote_failure())
      connector->Fail(connector->LossOf(server_nodes_.at(group), server_name_, cause));
  }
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
                        server_name_, cause));
  for (Candidate& candidate : candidates_) candidate.probe.Fail(cause, Now());
  HangUp();
}

void RendezvousClient::HangUp() {
  CloseConnectors();
  server_nodes_.clear();
  if (const auto stream = std::move(stream_)) deps().reports.Forget(*stream);
  for (Candidate& candidate : candidates_) candidate.stream.reset();
}

}  // namespace gradbus::cluster
