// A network, a clock and a transport that the cluster's tests move by hand.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <ranges>
#include <set>
#include <string>
#include <utility>

#include "daemon/cluster/peer_codec.h"
#include "daemon/cluster/peer_network.h"
#include "daemon/engine/transport.h"

namespace gradbus::cluster {

// What all nodes share.
struct FakeWorld {
  Time now = Time() + std::chrono::hours(1);
  std::deque<std::function<void()>> in_transit;
  std::map<NetAddress, PeerNetwork::AcceptHandler*> listening;
  std::set<std::string> cut_off;  // The hosts whose messages are dropped, in both directions.
  std::function<void(peer::PeerMessage&)> rewrite = [](peer::PeerMessage&) {};
  // Is called before a host is sent the news that a group has formed.
  std::function<void(const std::string& host)> on_group_formed = [](const std::string&) {};
};

class FakeStream final : public PeerStream {
 public:
  struct End {
    std::string host;
    Time last_heard;
    Listener listener{};

    void Lose(const std::string& cause) {
      if (const auto on_loss = std::exchange(listener, {}).on_loss) on_loss(cause);
    }
  };

  FakeStream(FakeWorld& world, Milliseconds timeout, std::shared_ptr<End> own,
             std::shared_ptr<End> other)
      : PeerStream(timeout, world.now),
        world_(world),
        own_(std::move(own)),
        other_(std::move(other)) {}
  ~FakeStream() override {
    own_->listener = {};
    Transmit([other = other_] { other->Lose("has hung up"); });
  }

  void Listen(Listener listener) override { own_->listener = std::move(listener); }
  void Send(const peer::PeerMessage& sent) override {
    peer::PeerMessage message = sent;
    world_.rewrite(message);
    if (message.has_downward() && Parse(message.downward().message()).has_group_formed())
      world_.on_group_formed(other_->host);
    Transmit([&world = world_, other = other_, message] {
      other->last_heard = world.now;
      const auto on_message = other->listener.on_message;
      if (on_message && message.body_case() != peer::PeerMessage::BODY_NOT_SET) on_message(message);
    });
  }

 private:
  Time last_heard() const override { return own_->last_heard; }
  void PostLoss(std::string cause) override {
    world_.in_transit.emplace_back([own = own_, cause] { own->Lose(cause); });
  }
  void Transmit(std::function<void()> arrival) {
    if (!world_.cut_off.contains(own_->host) && !world_.cut_off.contains(other_->host))
      world_.in_transit.push_back(std::move(arrival));
  }

  FakeWorld& world_;
  const std::shared_ptr<End> own_;
  const std::shared_ptr<End> other_;
};

// One node's view of the world.
class FakeNetwork final : public PeerNetwork {
 public:
  FakeNetwork(FakeWorld& world, std::string host, Milliseconds timeout)
      : world_(world), host_(std::move(host)), timeout_(timeout) {}

  Time Now() const override { return world_.now; }
  std::unique_ptr<PeerListener> Bind(const NetAddress& address) override {
    if (address.host != host_) Throw(ErrorCode::kDaemonUnavailable, "not this node's address");
    return std::make_unique<Port>(*this,
                                  NetAddress{host_, address.port != 0 ? address.port : kPort});
  }
  void SetAcceptHandler(AcceptHandler handler) override { on_accept_ = std::move(handler); }
  ConnectAttempt TryConnect(const NetAddress& address) override {
    if (world_.cut_off.contains(host_) || world_.cut_off.contains(address.host))
      return [] { return std::optional<int>(); };
    return [open = world_.listening.contains(address)] { return open ? 0 : ECONNREFUSED; };
  }
  std::unique_ptr<PeerStream> OpenStream(const NetAddress& address) override {
    const auto client = std::make_shared<FakeStream::End>(host_, world_.now);
    const auto server = std::make_shared<FakeStream::End>(address.host, world_.now);
    (*world_.listening.at(address))(std::make_unique<FakeStream>(world_, timeout_, server, client));
    return std::make_unique<FakeStream>(world_, timeout_, client, server);
  }

 private:
  static constexpr uint16_t kPort = 7000;

  struct Port final : PeerListener {
    Port(FakeNetwork& owner, NetAddress bound) : network(owner), at(std::move(bound)) {}
    const NetAddress& address() const override { return at; }

    FakeNetwork& network;
    const NetAddress at;

   private:
    void Listen() override { network.world_.listening[at] = &network.on_accept_; }
    void StopListening() override { network.world_.listening.erase(at); }
  };

  FakeWorld& world_;
  const std::string host_;
  const Milliseconds timeout_;
  AcceptHandler on_accept_;
};

// Moves no data. An operation agrees once every node has started it, and is done unless `stalled`.
struct FakeTransport final : engine::Transport {
  // How many operations each node of each group has started.
  using Starts = std::map<std::string, std::map<int, int>>;

  // NOLINTNEXTLINE(misc-multiple-inheritance): both are interfaces.
  struct Group final : engine::InterNodeGroup, engine::GroupExecutor {
    Group(FakeTransport& transport, const Options& options)
        : owner(transport),
          nodes(options.topology->nodes()),
          here(options.topology->here),
          started(owner.started[options.group_id]) {
      ++owner.open;
    }
    ~Group() override { --owner.open; }
    // A fake rank submits one operation at a time.
    GroupExecutor& executor(size_t /*index*/) override { return *this; }
    void Start(const engine::Work& work) override {
      steps = work.plan->steps().count();
      ++started[here];
    }
    bool Agree(bool /*inputs_ready*/) override {
      return std::ranges::all_of(std::views::iota(0, nodes),
                                 [this](int node) { return started[node] >= started[here]; });
    }
    Progress Run(uint64_t, OpStats&) override {
      return owner.stalled ? Progress() : Progress{true, steps, true};
    }
    void Cancel() override {}
    bool busy() const override { return true; }

    FakeTransport& owner;
    const int nodes;
    const int here;
    std::map<int, int>& started;
    uint64_t steps = 0;
  };

  explicit FakeTransport(Starts& shared_starts) : started(shared_starts) {}

  std::unique_ptr<engine::InterNodeGroup> Open(Options options) override {
    if (broken) Throw(ErrorCode::kUnsupported, "UCX is missing");
    connected.clear();
    for (const NetAddress& address : options.addresses) connected.push_back(address.host);
    return std::make_unique<Group>(*this, options);
  }

  Starts& started;                     // All nodes share it.
  std::vector<std::string> connected;  // The hosts of the latest group.
  int open = 0;
  bool stalled = false;
  bool broken = false;
};

}  // namespace gradbus::cluster
