#include "daemon/cluster/rendezvous_server.h"

#include <algorithm>
#include <utility>

#include "daemon/cluster/group_connector.h"

namespace gradbus::cluster {
namespace {

constexpr size_t kMaxRemoteMembers = 65536;  // In all the groups of one job.
// How often a server without peers checks whether it still needs to listen.
constexpr Milliseconds kListenCheckInterval{250};

}  // namespace

void RendezvousServer::RemoteMember::Fail(const Error& error) {
  if (!admitted && peer.stream) peer.stream->Send(RefusalMessage(id, error));
}

void RendezvousServer::RemoteMember::Evict(uint32_t generation) {
  peer::PeerMessage message;
  message.mutable_evicted()->set_member(id);
  message.mutable_evicted()->set_generation(generation);
  if (peer.stream) peer.stream->Send(message);
}

int RendezvousServer::FormedGroup::NodeOf(const Peer* peer) const {
  const auto node = std::ranges::find(nodes, peer, &Node::peer);
  return node == nodes.end() ? -1 : static_cast<int>(node - nodes.begin());
}

void RendezvousServer::FormedGroup::Broadcast(const peer::PeerMessage& message) const {
  for (const Node& node : nodes) {
    if (node.peer != nullptr) node.peer->stream->Send(message);
  }
}

RendezvousServer::RendezvousServer(Dependencies dependencies, std::string secret, uint32_t user,
                                   Bind bind)
    : Rendezvous(std::move(dependencies), std::move(secret)), user_(user), bind_(std::move(bind)) {}

RendezvousServer::~RendezvousServer() {
  Disconnect();
  for (Peer& peer : peers_) {
    while (!peer.members.empty()) RemoveMember(peer, peer.members.begin()->first, kLostWithNode);
  }
}

void RendezvousServer::Disconnect() {
  groups_.clear();
  CloseConnectors();
  for (Peer& peer : peers_) {
    if (const auto stream = std::move(peer.stream)) deps().reports.Forget(*stream);
  }
}

std::vector<PeerStream*> RendezvousServer::Streams() const {
  std::vector<PeerStream*> streams;
  for (const Peer& peer : peers_) {
    if (peer.stream) streams.push_back(peer.stream.get());
  }
  return streams;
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
    OnGroupMessage(nullptr, message);
  Time next = UpdateListening(now);
  for (PeerStream* stream : Streams()) next = std::min(next, stream->Tick(now));
  return next;
}

Time RendezvousServer::UpdateListening(Time now) {
  const Time forming = deps().queue.FormingSince(secret());
  const Time start = forming == kNever ? kNever : forming + listen_delay_;
  if (peers_.empty() && now < start) {
    listening_.reset();
    return start;
  }
  try {
    if (!listening_) listening_.emplace(bind_(address_));
  } catch (const Error& error) {
    // This fails nobody, since all the job's ranks may yet turn out to be on this node.
    if (!std::exchange(warned_, true)) deps().warn(user_, error.message());
  }
  return peers_.empty() ? now + kListenCheckInterval : kNever;
}

void RendezvousServer::AddPeer(std::unique_ptr<PeerStream> stream, const peer::Hello& hello,
                               const std::string& proof) {
  const auto earlier = std::ranges::find(peers_, hello.daemon(), &Peer::daemon);
  if (earlier != peers_.end()) OnPeerLost(*earlier, "has restarted, or had lost touch");
  Peer& peer = peers_.emplace_back();
  peer.stream = std::move(stream);
  peer.daemon = hello.daemon();
  peer.address = NetAddress::Of(hello.address()).value_or(NetAddress());
  peer.standby = NetAddress::Parse(hello.standby());
  peer.name = DescribeNode(hello.name(), peer.address);
  peer.stream->set_timeout(std::min(deps().options.timeout, ReadTimeout(hello.timeout_ms())));
  peer.stream->Listen({std::bind_front(&RendezvousServer::OnMessage, this, std::ref(peer)),
                       std::bind_front(&RendezvousServer::OnPeerLost, this, std::ref(peer))});
  peer::PeerMessage message;
  peer::Welcome& welcome = *message.mutable_welcome();
  welcome.set_name(deps().options.node_name);
  welcome.set_timeout_ms(peer.stream->timeout().count());
  welcome.mutable_proof()->set_hmac(proof);
  *welcome.mutable_version() = OwnVersion();
  Write(deps().standbys.addresses, *welcome.mutable_standbys());
  peer.stream->Send(message);
}

void RendezvousServer::OnMessage(Peer& peer, const peer::PeerMessage& message) try {
  deps().request_tick();
  switch (message.body_case()) {
    case peer::PeerMessage::kJoin:
      return OnJoin(peer, message.join());
    case peer::PeerMessage::kLeave:
      return RemoveMember(peer, message.leave().member(), Read(message.leave()));
    case peer::PeerMessage::kAbort:
      if (const auto found = peer.members.find(message.abort().member());
          found != peer.members.end()) {
        deps().queue.Abort(found->second,
                           {message.abort().reason().substr(0, kMaxNameBytes),
                            static_cast<ErrorCode>(message.abort().code())},
                           Now());
      }
      return;
    case peer::PeerMessage::kTransportAddresses:
    case peer::PeerMessage::kGroupFailed:
      return OnGroupMessage(&peer, message);
    default:
      return OnQueryMessage(*peer.stream, message);
  }
} catch (const Error& error) {
  OnPeerLost(peer, error.message());
}

void RendezvousServer::OnJoin(Peer& peer, const peer::Join& join) {
  const auto earlier = peer.members.find(join.rejoin().earlier_member());
  Expect(join.member() != 0 && !peer.members.contains(join.member()));
  RemoteMember& member = peer.members.try_emplace(join.member(), peer, join.member()).first->second;
  try {
    if (remote_members_ == kMaxRemoteMembers) {
      Throw(ErrorCode::kResourceExhausted,
            "a job's groups may have {} ranks in all on other nodes; leave some",
            kMaxRemoteMembers);
    }
    JoinRequest request = Read(join);
    request.secret = secret();
    request.uid = user_;
    request.client = peer.daemon;  // Two daemons may have one name.
    request.min_epoch = EpochNow();
    request.remote_node = peer.name;
    deps().queue.Add(request, member, earlier != peer.members.end() ? &earlier->second : nullptr,
                     Now());
    ++remote_members_;
  } catch (const Error& error) {
    member.Fail(error);
    peer.members.erase(join.member());
  }
}

void RendezvousServer::RemoveMember(Peer& peer, uint64_t id, const Departure& departure) {
  const auto found = peer.members.find(id);
  if (found == peer.members.end()) return;
  deps().queue.Remove(found->second, departure, Now());
  peer.members.erase(found);
  --remote_members_;
}

std::shared_ptr<queue::RemoteLink> RendezvousServer::OnGroupFormed(
    const queue::MemberTable& members) {
  FormedGroup& group = groups_[++last_group_];
  peer::PeerMessage message;
  peer::GroupFormed& formed = *message.mutable_group_formed();
  formed.set_group(last_group_);
  formed.set_generation(members.generation());
  Write(members.lineage(), *formed.mutable_lineage());
  ChooseStandbys();
  Write(deps().standbys.addresses, *formed.mutable_standbys());
  plan::Topology topology;
  for (const queue::MemberTable::Entry& entry : members.entries()) {
    const auto* remote = dynamic_cast<const RemoteMember*>(entry.member);
    Peer* peer = remote != nullptr ? &remote->peer : nullptr;
    if (group.NodeOf(peer) < 0) group.nodes.push_back({peer, "", false});
    topology.node_of.push_back(group.NodeOf(peer));
    peer::GroupFormed::Rank& rank = *formed.add_ranks();
    rank.set_node(topology.node_of.back());
    rank.set_pid(entry.pid);
    rank.set_member(remote != nullptr ? remote->id : 0);
  }
  topology.here = group.NodeOf(nullptr);

  std::optional<NetworkInterface> interface;
  Milliseconds timeout = deps().options.timeout;
  for (const FormedGroup::Node& node : group.nodes) {
    if (node.peer == nullptr) continue;
    if (!interface) interface = InterfaceFor(node.peer->address);
    timeout = std::min(timeout, node.peer->stream->timeout());
  }
  const NetworkInterface own = interface.value_or(NetworkInterface());
  for (const FormedGroup::Node& node : group.nodes) {
    topology.names.push_back(node.peer != nullptr
                                 ? node.peer->name
                                 : DescribeNode(deps().options.node_name, own.address));
    formed.add_nodes(topology.names.back());
  }
  for (const int node : topology.Peers()) {
    formed.set_here(node);
    group.nodes[node].peer->stream->Send(message);
  }
  return OpenConnector(last_group_, std::move(topology), own.name, timeout);
}

void RendezvousServer::ChooseStandbys() {
  Standbys& standbys = deps().standbys;
  std::vector<NetAddress> chosen;
  for (const Peer& peer : peers_) {
    if (peer.standby) chosen.push_back(*peer.standby);
  }
  std::ranges::sort(chosen);
  if (standbys.own) chosen.insert(chosen.begin(), standbys.own->address());
  chosen.resize(std::min(chosen.size(), kMaxStandbys));
  standbys.Add(chosen);
  standbys.publish();
}

void RendezvousServer::FailGroups(const Error& cause) {
  for (auto next = groups_.begin(); next != groups_.end();)
    OnGroupFailed((next++)->first, -1, {cause});
}

void RendezvousServer::SendToServer(const peer::PeerMessage& message) {
  own_messages_.push_back(message);
  deps().request_tick();
}

void RendezvousServer::OnGroupMessage(const Peer* from, const peer::PeerMessage& message) {
  const peer::TransportAddresses& addresses = message.transport_addresses();
  const uint64_t id =
      message.has_group_failed() ? message.group_failed().group() : addresses.group();
  const auto found = groups_.find(id);
  if (found == groups_.end()) return;
  const FormedGroup& group = found->second;
  const int node = from != nullptr ? group.NodeOf(from) : connectors().at(id)->topology().here;
  Expect(node >= 0 || from == nullptr);
  if (message.has_group_failed()) return OnGroupFailed(id, node, Read(message.group_failed()));
  Expect(addresses.addresses_size() == 1 && group.nodes[node].transport_address.empty());
  OnTransportAddress(id, node, addresses.addresses(0));
}

void RendezvousServer::OnTransportAddress(uint64_t id, int node, const std::string& address) {
  FormedGroup& group = groups_.at(id);
  group.nodes[node].transport_address = address;
  if (std::ranges::any_of(group.nodes, &std::string::empty, &FormedGroup::Node::transport_address))
    return;
  peer::PeerMessage message;
  peer::TransportAddresses& all = *message.mutable_transport_addresses();
  all.set_group(id);
  for (const FormedGroup::Node& each : group.nodes) all.add_addresses(each.transport_address);
  group.Broadcast(message);
  connectors().at(id)->Connect(all);
}

void RendezvousServer::OnGroupFailed(uint64_t id, int node, const queue::GroupFailure& failure) {
  FormedGroup& group = groups_.at(id);
  if (node >= 0 && std::exchange(group.nodes[node].failed, true)) return;
  if (failure.completed < group.completed) {
    group.completed = failure.completed;
    group.Broadcast(GroupFailedMessage(id, failure));
    connectors().at(id)->Fail(failure);
  }
  if (!std::ranges::all_of(group.nodes, &FormedGroup::Node::failed)) return;
  peer::PeerMessage message;
  message.mutable_group_closed()->set_group(id);
  group.Broadcast(message);
  groups_.erase(id);
  CloseConnector(id);
}

void RendezvousServer::OnPeerLost(Peer& peer, const std::string& cause) {
  for (auto next = groups_.begin(); next != groups_.end();) {
    auto& [id, group] = *next++;
    const int node = group.NodeOf(&peer);
    if (node < 0) continue;
    group.nodes[node].peer = nullptr;
    OnGroupFailed(id, node, connectors().at(id)->LossOf(node, peer.name, cause));
  }
  while (!peer.members.empty()) RemoveMember(peer, peer.members.begin()->first, kLostWithNode);
  deps().reports.Forget(*peer.stream);
  peers_.remove_if([&](const Peer& each) { return &each == &peer; });
  deps().request_tick();
}

}  // namespace gradbus::cluster
