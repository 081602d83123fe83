#include "tests/scale/virtual_sockets.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "daemon/cluster/peer_codec.h"

namespace gradbus::scale {
namespace {

using cluster::PeerStream;
using Pipe = VirtualNetwork::Pipe;

constexpr uint16_t kPeerPort = 7474;
// The trips before a connection carries its first message: TCP's, and those of TLS or the proofs.
constexpr int kConnectingTrips = 4;
constexpr const char* kHungUp = "has exited, was killed, or has hung up";

class VirtualStream final : public PeerStream {
 public:
  struct End {
    void Lose(const std::string& cause) {
      if (const auto on_loss = std::exchange(listener, {}).on_loss) on_loss(cause);
    }

    std::shared_ptr<Pipe> out;
    Time last_heard;
    Listener listener{};  // NOLINT(readability-redundant-member-init)
  };

  VirtualStream(Fabric& fabric, Milliseconds timeout, std::shared_ptr<End> own,
                std::shared_ptr<End> other)
      : PeerStream(timeout, fabric.network.ClockOf(own->out->from)),
        fabric_(fabric),
        node_(own->out->from),
        own_(std::move(own)),
        other_(std::move(other)) {
    own_->last_heard = fabric_.network.ClockOf(node_);
    ++fabric_.sockets[node_].streams;
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory would throw.
  ~VirtualStream() override {
    --fabric_.sockets[node_].streams;
    own_->listener = {};
    fabric_.network.Send(own_->out, 0, [other = other_] { other->Lose(kHungUp); });
  }

  void Listen(Listener listener) override { own_->listener = std::move(listener); }
  void Send(const peer::v1::PeerMessage& message) override {
    VirtualNetwork& network = fabric_.network;
    const CostModel& costs = network.costs();
    std::string bytes = message.SerializeAsString();
    const size_t size = bytes.size();
    const Clock::duration cost = costs.per_message + (costs.per_control_byte * size);
    network.Spend(node_, cost);
    ++fabric_.sockets[node_].traffic.control_messages;
    network.Send(own_->out, size, [&network, other = other_, cost, bytes = std::move(bytes)] {
      const peer::v1::PeerMessage received = cluster::Parse(bytes);
      network.Spend(other->out->from,
                    cost + (network.costs().per_relayed_item * received.upward().items_size()));
      other->last_heard = network.ClockOf(other->out->from);
      const auto on_message = other->listener.on_message;
      if (on_message && !bytes.empty()) on_message(received);
    });
  }

 private:
  Time last_heard() const override { return own_->last_heard; }
  void PostLoss(std::string cause) override {
    fabric_.network.At({}, node_, [own = own_, cause] { own->Lose(cause); });
  }

  Fabric& fabric_;
  const int node_;
  const std::shared_ptr<End> own_;
  const std::shared_ptr<End> other_;
};

class VirtualPort final : public cluster::PeerListener {
 public:
  VirtualPort(Sockets& sockets, int node) : sockets_(sockets), address_(Fabric::AddressOf(node)) {}

  const NetAddress& address() const override { return address_; }

 private:
  void Listen() override { sockets_.listening = true; }
  void StopListening() override { sockets_.listening = false; }

  Sockets& sockets_;
  const NetAddress address_;
};

class VirtualPeerNetwork final : public cluster::PeerNetwork {
 public:
  VirtualPeerNetwork(Fabric& fabric, int node, Milliseconds timeout)
      : fabric_(fabric), node_(node), timeout_(timeout) {}

  Time Now() const override { return fabric_.network.ClockOf(node_); }
  std::unique_ptr<cluster::PeerListener> Bind(const NetAddress& /*address*/) override {
    return std::make_unique<VirtualPort>(fabric_.sockets[node_], node_);
  }
  void SetAcceptHandler(AcceptHandler handler) override {
    fabric_.sockets[node_].on_accept = std::move(handler);
  }
  ConnectAttempt TryConnect(const NetAddress& address) override {
    return [this, to = Fabric::NodeAt(address),
            answered = Now() + (2 * fabric_.network.costs().trip)]() -> std::optional<int> {
      if (Now() < answered || !fabric_.network.Reaches(node_, to)) return std::nullopt;
      return fabric_.sockets[to].listening ? 0 : ECONNREFUSED;
    };
  }
  std::unique_ptr<PeerStream> OpenStream(const NetAddress& address) override {
    const CostModel& costs = fabric_.network.costs();
    const int to = Fabric::NodeAt(address);
    fabric_.network.Spend(node_, costs.per_connection);
    const auto client = std::make_shared<VirtualStream::End>(
        std::make_shared<Pipe>(node_, to, Now() + (kConnectingTrips * costs.trip)), Time());
    const auto server =
        std::make_shared<VirtualStream::End>(std::make_shared<Pipe>(to, node_, Time()), Time());
    fabric_.network.Send(
        client->out, 0, [&fabric = fabric_, timeout = timeout_, to, client, server] {
          auto stream = std::make_unique<VirtualStream>(fabric, timeout, server, client);
          if (!fabric.sockets[to].listening) return;
          fabric.network.Spend(to, fabric.network.costs().per_connection);
          fabric.sockets[to].on_accept(std::move(stream));
        });
    return std::make_unique<VirtualStream>(fabric_, timeout_, client, server);
  }

 private:
  Fabric& fabric_;
  const int node_;
  const Milliseconds timeout_;
};

}  // namespace

class VirtualEndpoints final : public engine::net::Endpoints {
 public:
  VirtualEndpoints(Fabric& fabric, int node, const engine::Transport::Options& options)
      : fabric_(fabric), node_(node), id_(options.group_id), here_(options.topology->here) {
    for (const NetAddress& address : options.addresses) nodes_.push_back(Fabric::NodeAt(address));
    fabric_.sockets[node_].groups[id_] = this;
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory would throw.
  ~VirtualEndpoints() override {
    Sockets& sockets = fabric_.sockets[node_];
    sockets.groups.erase(id_);
    sockets.closed_groups.insert(id_);
    for (const auto& [peer, pipe] : pipes_) {
      Transmit(peer, 0, [from = here_](Listener& other) { other.OnBroken(from, "closed"); });
    }
  }

  Time Now() const override { return fabric_.network.ClockOf(node_); }
  void Listen(Listener& own) override { listener = &own; }
  void Send(int peer, engine::net::Frame frame) override {
    VirtualNetwork& network = fabric_.network;
    const size_t bytes = sizeof(frame.header) + frame.payload().size();
    Traffic& traffic = fabric_.sockets[node_].traffic;
    ++traffic.frames;
    traffic.frame_bytes += bytes;
    network.Spend(node_, network.costs().per_message);
    const Time sent = Transmit(
        peer, bytes,
        [&network, node = nodes_[peer], from = here_, header = frame.header,
         payload = std::vector(frame.payload().begin(), frame.payload().end())](Listener& other) {
          network.Spend(node, network.costs().per_message);
          std::ranges::copy(payload, other.OnHeader(from, header).begin());
          other.OnPayload(from);
        });
    if (frame.pending == nullptr) return;
    network.At(sent, node_, [&sockets = fabric_.sockets[node_], id = id_, pending = frame.pending] {
      sockets.inboxes[id].emplace_back([pending](Listener& own) {
        --*pending;
        own.OnSent();
      });
    });
  }

  Listener* listener = nullptr;
  engine::net::GroupConnections* connections = nullptr;

 private:
  Time Transmit(int peer, size_t bytes, Sockets::Delivery delivery) {
    std::shared_ptr<Pipe>& pipe = pipes_[peer];
    if (!pipe) {
      pipe = std::make_shared<Pipe>(node_, nodes_[peer],
                                    Now() + (kConnectingTrips * fabric_.network.costs().trip));
    }
    return fabric_.network.Send(
        pipe, bytes,
        [&sockets = fabric_.sockets[pipe->to], id = id_, delivery = std::move(delivery)]() mutable {
          sockets.inboxes[id].push_back(std::move(delivery));
        });
  }

  Fabric& fabric_;
  const int node_;
  const std::string id_;
  const int here_;
  std::vector<int> nodes_;  // By their numbers in the group.
  std::map<int, std::shared_ptr<Pipe>> pipes_;
};

NetAddress Fabric::AddressOf(int node) {
  return {fmt::format("10.0.{}.{}", node / 256, node % 256), kPeerPort};
}

int Fabric::NodeAt(const NetAddress& address) {
  const std::string& host = address.host;
  const size_t last = host.rfind('.');
  return (256 * std::stoi(host.substr(std::string_view("10.0.").size()))) +
         std::stoi(host.substr(last + 1));
}

std::unique_ptr<cluster::PeerNetwork> CreatePeerNetwork(Fabric& fabric, int node,
                                                        Milliseconds timeout) {
  return std::make_unique<VirtualPeerNetwork>(fabric, node, timeout);
}

std::unique_ptr<engine::InterNodeGroup> VirtualTransport::Open(Options options) {
  auto endpoints = std::make_unique<VirtualEndpoints>(fabric_, node_, options);
  VirtualEndpoints& own = *endpoints;
  auto group = std::make_unique<engine::net::NetworkGroup>(dependencies_, options,
                                                           std::move(endpoints), nullptr);
  own.connections = &group->connections();
  return group;
}

bool VirtualTransport::Advance() {
  Sockets& sockets = fabric_.sockets[node_];
  bool any = false;
  std::erase_if(sockets.inboxes, [&](const auto& entry) {
    const auto group = sockets.groups.find(entry.first);
    if (group == sockets.groups.end()) return sockets.closed_groups.contains(entry.first);
    for (const Sockets::Delivery& deliver : entry.second) deliver(*group->second->listener);
    return any = true;
  });
  for (const auto& [id, group] : sockets.groups) {
    if (group->Now() < group->connections->next_probe()) continue;
    group->connections->Probe(group->Now());
    any = true;
  }
  return any;
}

Time VirtualTransport::NextDeadline() const {
  Time next = kNever;
  for (const auto& [id, group] : fabric_.sockets[node_].groups)
    next = std::min(next, group->connections->next_probe());
  return next;
}

}  // namespace gradbus::scale
