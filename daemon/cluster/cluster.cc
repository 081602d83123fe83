#include "daemon/cluster/cluster.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/job_secret.h"
#include "daemon/cluster/rendezvous_client.h"
#include "daemon/cluster/rendezvous_server.h"

namespace gradbus::cluster {

Rendezvous* Cluster::Job::rendezvous() const {
  if (server) return server.get();
  return client.get();
}

Cluster::Cluster(Dependencies dependencies) : deps_(std::move(dependencies)) {
  deps_.network.SetAcceptHandler(std::bind_front(&Cluster::OnAccept, this));
  const Options& options = deps_.options;
  if (!options.port) return;
  fixed_listener_ =
      ListenerAt({options.interface.value_or(DefaultInterface()).address.host, *options.port});
  fixed_listening_.emplace(fixed_listener_);
}

Cluster::~Cluster() = default;

void Cluster::Add(const JoinRequest& join, GroupMember& member, GroupMember* earlier, Time now) {
  // The tick also erases the job again if the join is refused.
  RequestTick();
  Job& job = jobs_[join.secret];
  if (!job.running()) deps_.admit_job();
  if (job.rendezvous() == nullptr) ChooseRole(job, join);
  if (job.server && !job.client && join.rendezvous.kind != RendezvousAddress::Kind::kNone) {
    RendezvousAddress rendezvous = Resolve(join.rendezvous);
    if (join.rejoin && join.rejoin->lineage.spans_nodes != 0)
      rendezvous.node_span = RendezvousAddress::NodeSpan::kSeveralNodes;
    job.server->ExpectPeers(rendezvous);
  }
  if (earlier != nullptr && members_.at(earlier).job != &job)
    Throw(ErrorCode::kInvalidArgument, "a rank must come back with the ticket that it joined with");

  // What a rank brings along is older than what this daemon has heard itself.
  const std::vector<NetAddress> known = job.standbys.addresses;
  job.standbys.Add(join.rendezvous.standbys);
  job.standbys.Add(known);
  member.SetStandbys(job.standbys.addresses);
  Route(job, join, member, earlier, now);
  if (job.ranks++ == 0) job.owner = join.uid;
}

void Cluster::Route(Job& job, const JoinRequest& join, GroupMember& member, GroupMember* earlier,
                    Time now) {
  uint64_t client_id = 0;
  if (job.client && !job.server) {
    JoinRequest request = join;
    if (earlier != nullptr && request.rejoin) deps_.queue.Supersede(*earlier, *request.rejoin, now);
    client_id = job.client->Add(request, member,
                                earlier != nullptr ? members_.at(earlier).client_id : 0, now);
  } else {
    deps_.queue.Add(join, member, earlier, now);
    if (job.exited.any()) deps_.queue.FailJoins(join.secret, job.exited, job.launched, now);
  }
  members_[&member] = {&job, &member, client_id};
}

void Cluster::Reroute(Job& job, const std::vector<PendingJoin>& joins, Time now) {
  for (const PendingJoin& join : joins) {
    if (join.request.remote_node) continue;  // Its own daemon sends it again.
    try {
      Route(job, join.Resumed(now), *join.member, nullptr, now);
    } catch (const Error& error) {
      join.member->Fail(error);
    }
  }
}

Time Cluster::UpdateStandby(Job& job, const std::string& secret, Time now) {
  if (!job.server && job.client->stranded() && job.standbys.eligible()) TakeOver(job, secret, now);
  if (!job.server) return kNever;
  // Moving fails the groups that run, so it is a last resort while there are any.
  Time start = deps_.queue.FormingSince(secret);
  if (start != kNever && job.server->has_groups()) start += deps_.options.timeout;
  job.client->Search(now >= start);
  if (!job.client->connected())
    return std::min(job.client->Tick(now), now < start ? start : kNever);
  if (job.server->has_groups()) {
    job.server->FailGroups(
        {ErrorCode::kDaemonLost, "the job moves to another rendezvous server; rejoin"});
    return job.client->Tick(now);
  }
  const std::vector<PendingJoin> joins = deps_.queue.WithdrawJoins(secret);
  job.server.reset();
  Reroute(job, joins, now);
  job.client->Search(false);
  return kNever;
}

void Cluster::TakeOver(Job& job, const std::string& secret, Time now) {
  std::vector<NetAddress> standbys = job.standbys.addresses;
  standbys.resize(std::min(standbys.size(), kMaxStandbys));
  deps_.warn(job.owner,
             fmt::format("a job has lost its rendezvous server at {}, and meets at a standby; a "
                         "rank on a node that is new to it needs GRADBUS_RENDEZVOUS={}",
                         job.client->ticket_address(), fmt::join(standbys, ",")));
  const std::vector<PendingJoin> joins = job.client->TakeJoins();
  for (auto& [member, membership] : members_) {
    if (membership.job == &job) membership.client_id = 0;
  }
  CreateServer(job, secret, job.owner);
  job.server->ExpectPeers({RendezvousAddress::Kind::kHere,
                           RendezvousAddress::NodeSpan::kSeveralNodes,
                           job.standbys.own->address()});
  Reroute(job, joins, now);
}

NetAddress Cluster::ReservePeerPort(Job& job, const std::string& host) {
  if (!job.standbys.own) job.standbys.own = ListenerAt({host});
  return job.standbys.own->address();
}

void Cluster::PublishStandbys(const Job& job) const {
  for (const auto& [member, membership] : members_) {
    if (membership.job == &job) membership.member->SetStandbys(job.standbys.addresses);
  }
}

void Cluster::Remove(GroupMember& member, const Departure& departure, Time now) {
  RequestTick();
  const Membership membership = members_.extract(&member).mapped();
  --membership.job->ranks;
  if (membership.client_id != 0)
    return membership.job->client->Remove(membership.client_id, departure, now);
  deps_.queue.Remove(member, departure, now);
}

void Cluster::Abort(GroupMember& member, const AbortRequest& request, Time now) {
  RequestTick();
  const Membership& membership = members_.at(&member);
  if (membership.client_id != 0)
    return membership.job->client->Abort(membership.client_id, request, now);
  deps_.queue.Abort(member, request, now);
}

template <class Role, class... Arguments>
std::unique_ptr<Role> Cluster::CreateRendezvous(Job& job, Arguments&&... arguments) {
  job.standbys.reserve = std::bind_front(&Cluster::ReservePeerPort, this, std::ref(job));
  job.standbys.publish = std::bind_front(&Cluster::PublishStandbys, this, std::cref(job));
  return std::make_unique<Role>(
      Rendezvous::Dependencies{deps_, [this] { RequestTick(); }, job.standbys},
      std::forward<Arguments>(arguments)...);
}

NetAddress Cluster::RegisterTicket(const std::string& secret, uint32_t user,
                                   const NetAddress& known_peer) {
  Job& job = jobs_[secret];
  ++job.tickets;
  if (deps_.options.single_node || job.client) return {};
  std::optional<NetworkInterface> interface = deps_.options.interface;
  if (!interface && !known_peer.empty()) interface = InterfaceToward(known_peer);
  std::shared_ptr<PeerListener> listener = fixed_listener_;
  try {
    if (!listener)
      listener = ListenerAt({(interface ? *interface : DefaultInterface()).address.host});
  } catch (const Error& error) {
    // A node with no network at all still serves its own ranks.
    deps_.warn(user, error.message());
    return {};
  }
  job.reserved_port = listener;
  if (!job.server) CreateServer(job, secret, user);
  return listener->address();
}

void Cluster::ReleaseTicket(const std::string& secret) {
  RequestTick();
  --jobs_.at(secret).tickets;
}

void Cluster::AttachSession(const std::string& secret) {
  RequestTick();
  Job& job = jobs_[secret];
  if (!job.running()) deps_.admit_job();
  ++job.sessions;
}

void Cluster::DetachSession(const std::string& secret) {
  RequestTick();
  --jobs_.at(secret).sessions;
}

bool Cluster::has_jobs() const {
  return std::ranges::any_of(jobs_, [](const auto& entry) { return entry.second.running(); });
}

void Cluster::OnRankExited(const std::string& secret, int rank, int world_size, Time now) {
  const auto job = jobs_.find(secret);
  if (job == jobs_.end()) return;
  RequestTick();
  job->second.exited.set(rank);
  job->second.launched = world_size;
  deps_.queue.FailJoins(secret, job->second.exited, world_size, now);
}

std::shared_ptr<queue::RemoteLink> Cluster::OnGroupFormed(const std::string& secret,
                                                          const queue::MemberTable& members) {
  return jobs_.at(secret).server->OnGroupFormed(members);
}

void Cluster::ChooseRole(Job& job, const JoinRequest& join) {
  using Kind = RendezvousAddress::Kind;
  const Options& options = deps_.options;
  const RendezvousAddress& rendezvous = join.rendezvous;
  if (options.single_node && (rendezvous.kind == Kind::kElsewhere ||
                              rendezvous.node_span == RendezvousAddress::NodeSpan::kSeveralNodes)) {
    Throw(
        ErrorCode::kUnsupported,
        "the job spans daemons, but the one of node {:?} runs with --single-node; start it without",
        options.node_name);
  }
  if (rendezvous.kind == Kind::kNone || options.single_node) return;

  const NetAddress address = Resolve(rendezvous).address;
  if (rendezvous.kind == Kind::kHere || (rendezvous.kind == Kind::kAtAddress &&
                                         ClaimServerRole(job, address, rendezvous.node_span))) {
    return CreateServer(job, join.secret, join.uid);
  }
  if (options.interface && options.interface->address.loopback() && !address.loopback()) {
    Throw(ErrorCode::kInvalidArgument,
          "the job meets at {}, but node {:?} uses the loopback interface, which no other node can "
          "reach; change its gradbusd's --interface or GRADBUS_INTERFACE",
          address, options.node_name);
  }
  if (fixed_listener_) job.standbys.own = fixed_listener_;
  job.client = CreateRendezvous<RendezvousClient>(job, join.secret, address);
}

RendezvousAddress Cluster::Resolve(RendezvousAddress rendezvous) const {
  const std::optional<uint16_t>& fixed_port = deps_.options.port;
  uint16_t& port = rendezvous.address.port;
  if (rendezvous.kind == RendezvousAddress::Kind::kAtAddress && fixed_port.value_or(0) != 0)
    port = fixed_port.value_or(0);
  if (port < kLowestPort && port != fixed_port)
    Throw(ErrorCode::kInvalidArgument, "the ticket names port {}; create a new one", port);
  return rendezvous;
}

// The server of a job without a ticket is the daemon of the node that has the address. If the job
// is known to span nodes, several daemons may share this machine, and the first to listen serves.
// Any other job may turn out to need no port, and so must not depend on one being free.
bool Cluster::ClaimServerRole(Job& job, const NetAddress& address,
                              RendezvousAddress::NodeSpan node_span) try {
  if (node_span == RendezvousAddress::NodeSpan::kSeveralNodes) {
    job.port_claim.emplace(ListenerAt(address));
  } else {
    ListenerAt({address.host});
  }
  return true;
} catch (const Error&) {
  return false;
}

void Cluster::CreateServer(Job& job, const std::string& secret, uint32_t user) {
  job.server =
      CreateRendezvous<RendezvousServer>(job, secret, user, [this](const NetAddress& address) {
        // A ticket from before a restart may name another port than the fixed one.
        const bool fixed = deps_.options.port.value_or(0) != 0 && !address.loopback();
        return fixed ? fixed_listener_ : ListenerAt(address);
      });
}

// Port 0 matches any, so the jobs on one interface share a port.
std::shared_ptr<PeerListener> Cluster::ListenerAt(const NetAddress& address) {
  for (const auto& [at, weak] : listeners_) {
    const bool fits = at.host == address.host && (address.port == 0 || at.port == address.port);
    if (auto listener = weak.lock(); listener && fits) return listener;
  }
  std::shared_ptr<PeerListener> listener = deps_.network.Bind(address);
  listeners_[listener->address()] = listener;
  return listener;
}

void Cluster::OnAccept(std::unique_ptr<PeerStream> stream) {
  RequestTick();
  PendingStream& pending =
      pending_streams_.emplace_back(std::move(stream), deps_.network.Now() + deps_.options.timeout);
  pending.Listen(std::bind_front(&Cluster::OnHello, this, std::ref(pending)));
}

void Cluster::PendingStream::Listen(std::function<void(const peer::PeerMessage&)> on_message) {
  stream->Listen({std::move(on_message), [this](const std::string&) { stream.reset(); }});
}

void Cluster::PendingStream::Refuse(const Error& error) {
  stream->Send(RefusalMessage(0, error));
  Listen(nullptr);
}

void Cluster::OnHello(PendingStream& pending, const peer::PeerMessage& message) try {
  const peer::Hello& hello = message.hello();
  CheckVersion(hello.version(), hello.name(), deps_.options.node_name);
  Expect(NetAddress::Parse(hello.peer_port()).has_value());
  const auth::Handshake handshake = {hello.nonce(), auth::Handshake::CreateNonce()};
  peer::PeerMessage challenge;
  challenge.mutable_challenge()->set_nonce(handshake.server_nonce);
  pending.stream->Send(challenge);
  pending.Listen(std::bind_front(&Cluster::OnProof, this, std::ref(pending), hello, handshake));
} catch (const Error& error) {
  pending.Refuse(error);
}

void Cluster::OnProof(PendingStream& pending, const peer::Hello& hello,
                      const auth::Handshake& handshake, const peer::PeerMessage& message) try {
  using enum auth::Handshake::Role;
  RequestTick();
  const Job* with_other_key = nullptr;
  // Nothing else says which job is meant.
  for (const auto& [secret, job] : jobs_) {
    // A daemon that looks for the server must not take a client for it.
    if (!job.server && !(job.client && hello.redirected())) continue;
    Children* children = job.rendezvous()->children();
    if (children == nullptr) continue;
    if (handshake.Verify(kClient, secret, message.proof().hmac()))
      return Welcome(pending, hello, handshake.Prove(kServer, secret), *children);
    if (!hello.job().empty() && hello.job() == handshake.JobTag(secret)) with_other_key = &job;
  }
  if (with_other_key == nullptr)
    Throw(ErrorCode::kInvalidArgument, "it knows no job with this ticket");
  const std::string cause =
      fmt::format("nodes {:?} and {:?} have different job keys; {}", deps_.options.node_name,
                  hello.name().substr(0, kMaxNameBytes), kJobKeyFix);
  deps_.warn(with_other_key->owner, cause);
  throw Error(ErrorCode::kMismatch, cause);
} catch (const Error& error) {
  pending.Refuse(error);
}

void Cluster::Welcome(PendingStream& pending, const peer::Hello& hello, const std::string& proof,
                      Children& children) const {
  pending.stream->set_timeout(std::min(deps_.options.timeout, ReadTimeout(hello.timeout_ms())));
  peer::PeerMessage message;
  peer::Welcome& welcome = *message.mutable_welcome();
  welcome.set_name(deps_.options.node_name);
  welcome.set_daemon(deps_.options.daemon);
  welcome.set_timeout_ms(pending.stream->timeout().count());
  welcome.mutable_proof()->set_hmac(proof);
  *welcome.mutable_version() = OwnVersion();
  welcome.set_redirect(children.ChooseRedirect());
  pending.stream->Send(message);
  if (!welcome.redirect().empty()) return pending.Listen(nullptr);
  children.Add(std::move(pending.stream), hello);
}

void Cluster::Tick(Time now) {
  next_tick_ = kNever;
  for (auto& [secret, job] : jobs_) {
    Rendezvous* rendezvous = job.rendezvous();
    if (job.ranks == 0 && job.tickets == 0 && (rendezvous == nullptr || rendezvous->idle(now))) {
      job.server.reset();
      job.client.reset();
      job.port_claim.reset();
      continue;
    }
    const Time next_update = job.client ? UpdateStandby(job, secret, now) : kNever;
    const Time next = rendezvous != nullptr ? job.rendezvous()->Tick(now) : kNever;
    next_tick_ = std::min({next_tick_, next_update, next});
  }
  std::erase_if(jobs_, [](const auto& entry) {
    const Job& job = entry.second;
    return !job.running() && job.tickets == 0 && job.rendezvous() == nullptr;
  });
  std::erase_if(listeners_, [](const auto& entry) { return entry.second.expired(); });
  pending_streams_.remove_if(
      [now](const PendingStream& each) { return !each.stream || now >= each.deadline; });
  if (!pending_streams_.empty())
    next_tick_ = std::min(next_tick_, pending_streams_.front().deadline);
}

void Cluster::Disconnect() {
  for (const auto& [secret, job] : jobs_) {
    if (job.server) job.server->Disconnect();
    if (job.client) job.client->Disconnect();
  }
}

bool Cluster::connected() const { return !ConnectedJobs().empty(); }

std::vector<Cluster::ConnectedJob> Cluster::ConnectedJobs() const {
  std::vector<ConnectedJob> connected;
  for (const auto& [secret, job] : jobs_) {
    if (job.rendezvous() != nullptr && job.rendezvous()->connected())
      connected.push_back({secret, job.ranks != 0 ? std::optional(job.owner) : std::nullopt});
  }
  return connected;
}

void Cluster::CollectDiagnoses(const std::string& secret,
                               const std::function<void(std::vector<std::string>)>& done) {
  jobs_.at(secret).rendezvous()->Query({}, [done](const peer::Report& report) {
    done({report.diagnoses().begin(), report.diagnoses().end()});
  });
}

}  // namespace gradbus::cluster
