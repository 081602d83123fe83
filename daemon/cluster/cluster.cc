#include "daemon/cluster/cluster.h"

#include <algorithm>
#include <list>
#include <map>
#include <unordered_map>
#include <utility>

#include "daemon/cluster/host.h"
#include "daemon/cluster/visit.h"

namespace gradbus::cluster {
namespace {

// A ticket is any user's, and the daemon may be root's.
constexpr uint16_t kLowestPort = 1024;
// The end of a lease makes no sound.
constexpr std::chrono::seconds kSweepInterval{1};

// It is apart from the header so that the rest of the daemon sees nothing of the peer service.
class Parties final : public Cluster {
 public:
  Parties(Options options, queue::Queue& queue, plan::Fabric& fabric, Poller& poller,
          Mailbox& mailbox, Hooks hooks)
      : options_(std::move(options)),
        exchange_(options_, mailbox,
                  [this](std::unique_ptr<Line> line) { OnCall(std::move(line)); }),
        around_{options_,
                queue,
                fabric,
                mailbox,
                poller,
                exchange_,
                std::move(hooks.testify),
                std::move(hooks.warn),
                [this] { next_tick_ = Time(); }} {
    if (!options_.port) return;
    const NetAddress address = options_.interface.value_or(DefaultInterface()).address;
    standing_door_ = DoorAt({address.host, *options_.port});
    standing_hold_ = standing_door_->HoldOpen();
  }

  void Add(const JoinRequest& join, RankEndpoint& port, RankEndpoint* earlier, Time now) override {
    around_.stir();
    Roster& roster = RosterOf(join);
    if (earlier != nullptr && rosters_.at(earlier) != &roster) {
      Throw(ErrorCode::kInvalidArgument,
            "a rank must come back with the ticket that it joined with");
    }
    roster.Add(join, port, earlier, now);
    rosters_[&port] = &roster;
  }

  void Remove(RankEndpoint& port, const Departure& departure, Time now) override {
    around_.stir();
    rosters_.extract(&port).mapped()->Remove(port, departure, now);
  }

  void Abort(RankEndpoint& port, std::string_view reason, Time now) override {
    rosters_.at(&port)->Abort(port, reason, now);
  }

  void Wake(RankEndpoint& port, Time now) override { rosters_.at(&port)->Wake(port, now); }

  Registration RegisterTicket(const std::string& secret, uint32_t user,
                              const NetAddress& known_peer) override {
    if (options_.single_node) return {};
    std::optional<Interface> interface = options_.interface;
    if (!interface && !known_peer.empty()) interface = InterfaceToward(known_peer);
    std::shared_ptr<Door> door = standing_door_;
    try {
      if (!door) door = DoorAt({(interface ? *interface : DefaultInterface()).address.host});
    } catch (const Error& error) {
      // A node with no network at all still serves its own ranks.
      around_.warn(user, error.message());
      return {};
    }
    around_.stir();
    return {door->address(), HostOf(secret, user, [door] { return door; }).Lease()};
  }

  std::shared_ptr<queue::Tie> Convene(const std::string& secret, const queue::Roll& roll) override {
    return hosts_.at(secret)->Convene(roll);
  }

  void Disconnect() override {
    for (const auto& [secret, host] : hosts_) host->Disconnect();
    for (const auto& [secret, visit] : visits_) visit->Disconnect();
  }

  void Tick(Time now) override {
    next_tick_ = hosts_.empty() ? kNever : now + kSweepInterval;
    const auto tick = [&](const auto& entry) {
      if (entry.second->over(now)) return true;
      next_tick_ = std::min(next_tick_, entry.second->Tick(now));
      return false;
    };
    std::erase_if(hosts_, tick);
    std::erase_if(visits_, tick);
    std::erase_if(doors_, [](const auto& entry) { return entry.second.expired(); });
    strangers_.remove_if(
        [now](const Stranger& each) { return !each.line || now >= each.deadline; });
    if (!strangers_.empty()) next_tick_ = std::min(next_tick_, strangers_.front().deadline);
  }

  bool connected() const override {
    const auto connected = [](const auto& entry) { return entry.second->connected(); };
    return std::ranges::any_of(hosts_, connected) || std::ranges::any_of(visits_, connected);
  }

  NetAddress address() const override {
    return standing_door_ ? standing_door_->address() : NetAddress();
  }

  void Ask(const std::function<std::shared_ptr<Survey>(const std::string&)>& survey_for) override {
    const auto ask = [&](const auto& parties) {
      for (const auto& [secret, party] : parties) {
        if (const auto survey = party->connected() ? survey_for(secret) : nullptr)
          party->Ask(survey, Clock::now());
      }
    };
    ask(hosts_);
    ask(visits_);
    around_.stir();
  }

 private:
  // A caller that has not shown a secret.
  struct Stranger {
    std::unique_ptr<Line> line;
    Time deadline;
  };

  // Port 0 is any, so the jobs of one interface share a door.
  std::shared_ptr<Door> DoorAt(const NetAddress& address) {
    for (const auto& [at, weak] : doors_) {
      const bool fits = at.host == address.host && (address.port == 0 || at.port == address.port);
      if (auto door = weak.lock(); door && fits) return door;
    }
    auto door = std::make_shared<Door>(around_.poller, address, [this](UniqueFd connection) {
      exchange_.Answer(std::move(connection));
    });
    doors_[door->address()] = door;
    return door;
  }

  Host& HostOf(const std::string& secret, uint32_t user,
               std::function<std::shared_ptr<Door>()> find_door) {
    std::shared_ptr<Host>& host = hosts_[secret];
    if (!host) host = std::make_shared<Host>(around_, secret, user, std::move(find_door));
    return *host;
  }

  Roster& RosterOf(const JoinRequest& join) {
    const std::string& secret = join.secret;
    if (const auto host = hosts_.find(secret); host != hosts_.end()) return *host->second;
    if (const auto visit = visits_.find(secret); visit != visits_.end()) return *visit->second;
    const RendezvousAddress& rendezvous = join.rendezvous;
    if (options_.single_node &&
        (rendezvous.kind == RendezvousAddress::Kind::kElsewhere ||
         rendezvous.node_span == RendezvousAddress::NodeSpan::kSeveralNodes)) {
      Throw(ErrorCode::kUnsupported,
            "the job spans daemons, but the one of node {:?} runs with --single-node; start it "
            "without",
            options_.node_name);
    }
    if (rendezvous.kind == RendezvousAddress::Kind::kNone || options_.single_node)
      return around_.queue;

    NetAddress address = rendezvous.address;
    if (rendezvous.kind == RendezvousAddress::Kind::kAtAddress && options_.port.value_or(0) != 0)
      address.port = *options_.port;
    if (address.port < kLowestPort && address.port != options_.port) {
      Throw(ErrorCode::kInvalidArgument, "the ticket names port {}; create a new one",
            address.port);
    }
    if (rendezvous.kind == RendezvousAddress::Kind::kHere) {
      return HostOf(secret, join.uid, [this, address] {
        return options_.port.value_or(0) != 0 ? standing_door_ : DoorAt(address);
      });
    }
    if (rendezvous.kind == RendezvousAddress::Kind::kAtAddress) {
      if (Host* host = TryToHost(join, address)) return *host;
    }
    if (options_.interface && options_.interface->address.loopback() && !address.loopback()) {
      Throw(
          ErrorCode::kInvalidArgument,
          "the job meets at {}, but node {:?} uses the loopback interface, which no other node can "
          "reach; change its gradbusd's --interface or GRADBUS_INTERFACE",
          address, options_.node_name);
    }
    return *(visits_[secret] = std::make_unique<Visit>(around_, secret, address));
  }

  // Null if the address is another node's, or another daemon listens there.
  Host* TryToHost(const JoinRequest& join, const NetAddress& address) try {
    std::shared_ptr<Door> door = DoorAt(address);
    // Only listening keeps a second daemon of this machine from the port.
    const std::shared_ptr<void> claim =
        join.rendezvous.node_span == RendezvousAddress::NodeSpan::kSeveralNodes ? door->HoldOpen()
                                                                                : nullptr;
    return &HostOf(join.secret, join.uid, [door, claim] { return door; });
  } catch (const Error&) {
    return nullptr;
  }

  void OnCall(std::unique_ptr<Line> line) {
    around_.stir();
    Stranger& stranger = strangers_.emplace_back(std::move(line), Clock::now() + options_.timeout);
    const auto on_letter = [this, &stranger](const peer::Letter& letter) {
      around_.stir();
      const auto host = hosts_.find(letter.hello().secret());
      if (host != hosts_.end())
        return host->second->Welcome(std::move(stranger.line), letter.hello());
      stranger.line->Send(
          RefusalLetter(0, {ErrorCode::kInvalidArgument, "it knows no job with this ticket"}));
      // One guess to a call.
      stranger.line->Listen({nullptr, [&stranger](const std::string&) { stranger.line.reset(); }});
    };
    stranger.line->Listen({on_letter, [&stranger](const std::string&) { stranger.line.reset(); }});
  }

  const Options options_;
  Exchange exchange_;
  const Surroundings around_;
  std::map<NetAddress, std::weak_ptr<Door>> doors_;
  std::shared_ptr<Door> standing_door_;
  std::shared_ptr<void> standing_hold_;
  std::list<Stranger> strangers_;
  // Hashed, so that the time of a search tells a stranger nothing of the secrets.
  std::unordered_map<std::string, std::shared_ptr<Host>> hosts_;
  std::unordered_map<std::string, std::unique_ptr<Visit>> visits_;
  std::unordered_map<const RankEndpoint*, Roster*> rosters_;
};

}  // namespace

std::unique_ptr<Cluster> Cluster::Create(Options options, queue::Queue& queue, plan::Fabric& fabric,
                                         Poller& poller, Mailbox& mailbox, Hooks hooks) {
  return std::make_unique<Parties>(std::move(options), queue, fabric, poller, mailbox,
                                   std::move(hooks));
}

}  // namespace gradbus::cluster
