#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/cluster/rendezvous.h"
#include "daemon/cluster/server_sessions.h"

namespace gradbus::cluster {

// A job at the daemon that made its ticket. All the job's groups form in this daemon's queue, to
// which the server adds the ranks of other nodes. Afterwards it only passes on failures and
// queries.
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
  std::shared_ptr<queue::RemoteLink> OnGroupFormed(const queue::MemberTable& members);
  // Whether any node is still in a group that has formed here with ranks of other nodes.
  bool has_groups() const { return !groups_.empty(); }
  void FailGroups(const Error& cause);

  Time Tick(Time now) override;
  bool connected() const override { return !sessions_.empty(); }
  bool idle(Time /*now*/) const override { return sessions_.empty(); }
  void Disconnect() override;
  Children* children() override { return &sessions_.children(); }
  void Query(const peer::Query& query, ReportCollector::Callback done) override {
    Collect(query, nullptr, std::move(done));
  }
  void SendToServer(const peer::PeerMessage& message) override;

 private:
  using Session = ServerSessions::Session;

  // A rank on another node, which hears from the queue only if its group fails before it forms.
  struct RemoteMember final : GroupMember {
    RemoteMember(ServerSessions& all, Session& own, uint64_t number)
        : sessions(all), session(own), id(number) {}
    void Admit(const RankAssignment& /*assignment*/, const Lineage& /*lineage*/) override {
      admitted = true;
    }
    void Evict(uint32_t generation) override;
    void Fail(const Error& error) override;

    ServerSessions& sessions;
    Session& session;
    const uint64_t id;
    bool admitted = false;
  };
  // A group that has formed with ranks of other nodes.
  struct FormedGroup {
    // Returns the sessions of its other nodes that are not lost.
    std::vector<Session*> Recipients() const;

    std::vector<Session*> sessions;  // By node. It is null for this node, and for one that is lost.
    std::unordered_map<const Session*, int> nodes;
    std::vector<bool> failed;  // By node.
    int unfailed = 0;
    uint64_t completed = UINT64_MAX;  // The fewest operations with which a node has failed.
  };

  Time UpdateListening(Time now);
  // Makes the connected daemons with the lowest addresses the job's standbys.
  void ChooseStandbys();
  void OnMessage(Session& session, const peer::PeerMessage& message);
  void OnJoin(Session& session, const peer::Join& join);
  void RemoveMember(const Session& session, uint64_t id, const Departure& departure);
  void RemoveMembers(const Session& session);
  // `from` is null for this node's own report.
  void OnGroupFailed(const Session* from, const peer::GroupFailed& failed);
  // `node` is -1 for this node if it has none of the ranks.
  void FailGroup(uint64_t id, int node, const queue::GroupFailure& failure);
  void OnSessionEnded(Session& session, const std::string& cause);

  void OnQuery(const Session& session, const peer::Query& query);
  // Asks this node and the others, but for a diagnosis not the `requester`, which may be null.
  void Collect(const peer::Query& query, const Session* requester, ReportCollector::Callback done);
  void CollectLateRanks(const peer::Query& query, ReportCollector::Callback done);
  void Ask(const std::vector<Session*>& sessions, const peer::Query& query,
           ReportCollector::Callback done);

  const uint32_t user_;
  const Bind bind_;
  NetAddress address_;
  std::shared_ptr<PeerListener> port_;
  std::optional<PeerListener::Hold> listening_;
  Milliseconds listen_delay_{};  // How long a group waits for ranks before the server listens.
  bool warned_ = false;

  ServerSessions sessions_;
  std::map<std::pair<uint64_t, uint64_t>, RemoteMember> members_;  // By daemon and its number.
  uint64_t last_group_ = 0;
  std::map<uint64_t, FormedGroup> groups_;
  std::vector<peer::PeerMessage> own_messages_;  // The next Tick() handles them.
  // Who waits to hear the late ranks of an operation, by its group and its number. All the nodes
  // that wait for it ask at about the same time, and share one query.
  std::map<std::pair<uint64_t, uint64_t>, std::vector<ReportCollector::Callback>> late_queries_;
};

}  // namespace gradbus::cluster
