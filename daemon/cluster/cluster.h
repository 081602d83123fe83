#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "daemon/auth/handshake.h"
#include "daemon/cluster/options.h"
#include "daemon/cluster/peer_network.h"
#include "daemon/cluster/standbys.h"
#include "daemon/engine/transport.h"
#include "daemon/queue/queue.h"

namespace gradbus::cluster {

class Children;
class Rendezvous;
class RendezvousClient;
class RendezvousServer;

// Owns every join on this node. It takes each rank to where its job's groups form, which is this
// daemon's queue or the rendezvous server on another node. Only the event loop calls it.
class Cluster final : public GroupRegistry, public JobRegistry {
 public:
  using DiagnosisCallback = std::function<void(const std::optional<std::string>&)>;

  // The cluster borrows the first four.
  struct Dependencies {
    const Options& options;
    PeerNetwork& network;
    queue::Queue& queue;
    engine::Transport& transport;
    // Is called before a job's first rank on this node joins, and throws to refuse it.
    std::function<void()> admit_job;
    // Calls back on the event loop, now or later, with this node's diagnosis of that secret's job.
    std::function<void(const std::string&, DiagnosisCallback)> diagnose;
    std::function<void(uint32_t user, std::string_view)> warn;
  };

  // A job that is in touch with other nodes.
  struct ConnectedJob {
    std::string secret;
    std::optional<uint32_t> owner;  // Empty if it has no rank on this node.
  };

  // Throws if the port of the options is unusable.
  explicit Cluster(Dependencies dependencies);
  ~Cluster() override;

  void Add(const JoinRequest& join, GroupMember& member, GroupMember* earlier, Time now) override;
  void Remove(GroupMember& member, const Departure& departure, Time now) override;
  void Abort(GroupMember& member, const AbortRequest& request, Time now) override;
  void Wake(GroupMember& member, Time now) override { deps_.queue.Wake(member, now); }
  NetAddress RegisterTicket(const std::string& secret, uint32_t user,
                            const NetAddress& known_peer) override;
  void ReleaseTicket(const std::string& secret) override;
  void OnRankExited(const std::string& secret, int rank, int world_size, Time now) override;
  void AttachSession(const std::string& secret) override;
  void DetachSession(const std::string& secret) override;
  // The queue calls this when a group has formed with ranks of other nodes.
  std::shared_ptr<queue::RemoteLink> OnGroupFormed(const std::string& secret,
                                                   const queue::MemberTable& members);

  // Sends heartbeats, notices silence, and opens and closes ports. Call it at next_tick().
  void Tick(Time now);
  Time next_tick() const { return next_tick_; }
  // Hangs up because the daemon is about to exit, so that the other nodes blame this one.
  void Disconnect();

  // Whether any job has a rank or a session on this node.
  bool has_jobs() const;
  // Whether it is in touch with another daemon.
  bool connected() const;
  // Returns where the daemon listens all the time, or an empty address.
  NetAddress address() const { return fixed_listener_ ? fixed_listener_->address() : NetAddress(); }
  std::vector<ConnectedJob> ConnectedJobs() const;
  // Calls back within a few seconds with the diagnoses of a connected job's nodes, this one
  // included.
  void CollectDiagnoses(const std::string& secret,
                        const std::function<void(std::vector<std::string>)>& done);

 private:
  // A job with neither `server` nor `client` cannot leave this node. It has both while this daemon
  // serves as a standby, and the client then only looks for a server that goes before this one.
  struct Job {
    Rendezvous* rendezvous() const;
    bool running() const { return ranks != 0 || sessions != 0; }

    uint32_t owner = 0;
    size_t ranks = 0;  // On this node.
    size_t sessions = 0;
    size_t tickets = 0;
    RankSet exited;                               // The ranks whose exit the launcher has reported.
    int launched = 0;                             // How many ranks the launcher has started.
    std::shared_ptr<PeerListener> reserved_port;  // The port in its ticket.
    std::optional<PeerListener::Hold> port_claim;
    Standbys standbys;
    std::unique_ptr<RendezvousServer> server;
    std::unique_ptr<RendezvousClient> client;
  };
  struct Membership {
    Job* job;
    GroupMember* member;
    uint64_t client_id;  // The rendezvous client's number for it, or 0 if it joined the queue.
  };
  // A stream whose other end has not yet proved that it holds a secret.
  struct PendingStream {
    // Passes its next messages to `on_message`, or ignores them if that is empty.
    void Listen(std::function<void(const peer::PeerMessage&)> on_message);
    // Each stream gets one guess at a secret.
    void Refuse(const Error& error);

    std::unique_ptr<PeerStream> stream;
    Time deadline;
  };

  void RequestTick() { next_tick_ = Time(); }
  std::shared_ptr<PeerListener> ListenerAt(const NetAddress& address);
  template <class Role, class... Arguments>
  std::unique_ptr<Role> CreateRendezvous(Job& job, Arguments&&... arguments);
  // Makes this daemon the job's server or a client of it, as the job's first join says.
  void ChooseRole(Job& job, const JoinRequest& join);
  // Applies the fixed port to the address, and throws if its port may not be used.
  RendezvousAddress Resolve(RendezvousAddress rendezvous) const;
  bool ClaimServerRole(Job& job, const NetAddress& address, RendezvousAddress::NodeSpan node_span);
  void CreateServer(Job& job, const std::string& secret, uint32_t user);
  // Passes a join to the job's queue or client. Throws if it is refused.
  void Route(Job& job, const JoinRequest& join, GroupMember& member, GroupMember* earlier,
             Time now);
  void Reroute(Job& job, const std::vector<PendingJoin>& joins, Time now);
  // Has this daemon take the place of the job's server, or give it up. Returns when to call it
  // next.
  Time UpdateStandby(Job& job, const std::string& secret, Time now);
  void TakeOver(Job& job, const std::string& secret, Time now);
  NetAddress ReservePeerPort(Job& job, const std::string& host);
  void PublishStandbys(const Job& job) const;
  void OnAccept(std::unique_ptr<PeerStream> stream);
  void OnHello(PendingStream& pending, const peer::PeerMessage& message);
  void OnProof(PendingStream& pending, const peer::Hello& hello, const auth::Handshake& handshake,
               const peer::PeerMessage& message);
  // Takes the other end of the stream as a child, or sends it on to one.
  void Welcome(PendingStream& pending, const peer::Hello& hello, const std::string& proof,
               Children& children) const;

  const Dependencies deps_;
  Time next_tick_ = kNever;
  std::map<NetAddress, std::weak_ptr<PeerListener>> listeners_;
  std::shared_ptr<PeerListener> fixed_listener_;
  std::optional<PeerListener::Hold> fixed_listening_;
  std::list<PendingStream> pending_streams_;
  // By secret. It is hashed, so that the time of a search tells a client nothing of the secrets.
  std::unordered_map<std::string, Job> jobs_;
  std::unordered_map<const GroupMember*, Membership> members_;
};

}  // namespace gradbus::cluster
