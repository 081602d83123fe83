#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/cluster/rendezvous.h"

namespace gradbus::cluster {

// A job at the daemon that made its ticket. All the job's groups form in this daemon's queue, to
// which the server adds the ranks of other nodes. Afterwards it only passes on transport addresses,
// failures and queries.
//
// A standby is such a server too, while it takes that daemon's place.
class RendezvousServer final : public Rendezvous {
 public:
  using Bind = std::function<std::shared_ptr<PeerListener>(const NetAddress&)>;

  // `bind` returns the port at an address, or throws. It is called when the server needs to listen.
  RendezvousServer(Dependencies dependencies, std::string secret, uint32_t user, Bind bind);
  ~RendezvousServer() override;

  // Takes what a rank on this node says of the job's nodes, which decides where and when to listen.
  void ExpectPeers(const RendezvousAddress& rendezvous);
  // Takes a stream whose other end has proved that it holds the secret, and welcomes it with
  // `proof`.
  void AddPeer(std::unique_ptr<PeerStream> stream, const peer::Hello& hello,
               const std::string& proof);
  std::shared_ptr<queue::RemoteLink> OnGroupFormed(const queue::MemberTable& members);
  // Whether any node is still in a group that has formed here with ranks of other nodes.
  bool has_groups() const { return !groups_.empty(); }
  void FailGroups(const Error& cause);

  Time Tick(Time now) override;
  bool idle(Time /*now*/) const override { return peers_.empty(); }
  void Disconnect() override;
  void SendToServer(const peer::PeerMessage& message) override;

 private:
  struct Peer;

  // A rank on another node, which hears from the queue only if its group fails before it forms.
  struct RemoteMember final : GroupMember {
    RemoteMember(Peer& node, uint64_t number) : peer(node), id(number) {}
    void Admit(const RankAssignment& /*assignment*/, const Lineage& /*lineage*/) override {
      admitted = true;
    }
    void Evict(uint32_t generation) override;
    void Fail(const Error& error) override;

    Peer& peer;
    const uint64_t id;
    bool admitted = false;
  };
  // A client of this server.
  struct Peer {
    std::unique_ptr<PeerStream> stream;  // Null after Disconnect().
    uint64_t daemon = 0;
    NetAddress address;
    std::optional<NetAddress> standby;
    std::string name;
    std::map<uint64_t, RemoteMember> members;
  };
  // A group that has formed with ranks of other nodes.
  struct FormedGroup {
    struct Node {
      Peer* peer = nullptr;  // Null for this node, and for one that is lost.
      std::string transport_address;
      bool failed = false;
    };

    int NodeOf(const Peer* peer) const;
    void Broadcast(const peer::PeerMessage& message) const;

    std::vector<Node> nodes;
    uint64_t completed = UINT64_MAX;  // The fewest operations with which a node has failed.
  };

  std::vector<PeerStream*> Streams() const override;
  Milliseconds QueryTimeout() const override { return kReportTimeout; }

  Time UpdateListening(Time now);
  // Makes the connected daemons with the lowest addresses the job's standbys.
  void ChooseStandbys();
  void OnMessage(Peer& peer, const peer::PeerMessage& message);
  void OnJoin(Peer& peer, const peer::Join& join);
  void RemoveMember(Peer& peer, uint64_t id, const Departure& departure);
  // `from` is null for this node's own messages.
  void OnGroupMessage(const Peer* from, const peer::PeerMessage& message);
  void OnTransportAddress(uint64_t id, int node, const std::string& address);
  // `node` is -1 for this node if it has none of the ranks.
  void OnGroupFailed(uint64_t id, int node, const queue::GroupFailure& failure);
  void OnPeerLost(Peer& peer, const std::string& cause);

  const uint32_t user_;
  const Bind bind_;
  NetAddress address_;
  std::optional<PeerListener::Hold> listening_;
  Milliseconds listen_delay_{};  // How long a group waits for ranks before the server listens.
  bool warned_ = false;

  std::list<Peer> peers_;
  size_t remote_members_ = 0;
  uint64_t last_group_ = 0;
  std::map<uint64_t, FormedGroup> groups_;
  std::vector<peer::PeerMessage> own_messages_;  // The next Tick() handles them.
};

}  // namespace gradbus::cluster
