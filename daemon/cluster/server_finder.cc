#include "daemon/cluster/server_finder.h"

#include <algorithm>
#include <utility>

namespace gradbus::cluster {
namespace {

// One failed handshake proves nothing, since the server may have been closing its port or dying.
constexpr int kMaxFailedHandshakes = 5;

}  // namespace

ServerFinder::ServerFinder(const Rendezvous::Dependencies& dependencies, const std::string& secret,
                           const NetAddress& server, Listener listener)
    : deps_(dependencies), secret_(secret), listener_(std::move(listener)) {
  candidates_.emplace_back(deps_.network, server);
}

Time ServerFinder::Tick(Time now, bool wanted, const std::optional<Resumption>& resumption) {
  UpdateCandidates(resumption);
  Time next = kNever;
  for (Candidate& candidate : candidates_) {
    const bool tries = resumption ? candidate.address == resumption->server : wanted;
    if (tries && !candidate.stream && candidate.probe.Poll(now)) Begin(candidate, resumption);
    if (candidate.stream) {
      next = std::min(next, candidate.stream->Tick(now));
    } else if (tries) {
      next = std::min(next, candidate.probe.next_poll());
    }
  }
  return next;
}

void ServerFinder::UpdateCandidates(const std::optional<Resumption>& resumption) {
  std::vector<NetAddress> wanted = deps_.standbys.addresses;
  std::erase_if(wanted,
                [&](const NetAddress& each) { return !deps_.standbys.GoesBeforeOwn(each); });
  if (resumption) wanted = {resumption->server};
  candidates_.remove_if([&](const Candidate& each) {
    return &each != &candidates_.front() && std::ranges::count(wanted, each.address) == 0;
  });
  for (const NetAddress& address : wanted) {
    if (std::ranges::count(candidates_, address, &Candidate::address) == 0)
      candidates_.emplace_back(deps_.network, address);
  }
}

void ServerFinder::BackOff(const std::string& cause) {
  for (Candidate& candidate : candidates_) Drop(candidate, cause);
}

void ServerFinder::Stop() {
  for (Candidate& candidate : candidates_) {
    candidate.stream.reset();
    candidate.probe.Reset();
  }
}

void ServerFinder::Begin(Candidate& candidate, const std::optional<Resumption>& resumption) try {
  // Data for this machine stays on loopback.
  const Options& options = deps_.options;
  const bool chosen =
      options.interface && (options.interface->address.loopback() || !candidate.address.loopback());
  const std::string host = (chosen ? options.interface : InterfaceToward(candidate.address))
                               .value_or(NetworkInterface())
                               .address.host;
  peer::Hello& hello = candidate.hello = {};
  hello.set_daemon(options.daemon);
  hello.set_name(options.node_name);
  hello.set_address(host);
  hello.set_timeout_ms(options.timeout.count());
  hello.set_peer_port(format_as(deps_.standbys.reserve(host)));
  *hello.mutable_version() = OwnVersion();
  hello.set_route(RandomNumber());
  if (resumption) {
    hello.set_session(resumption->session);
    hello.set_received(resumption->received);
  }
  SendHello(candidate, candidate.address);
} catch (const Error& error) {
  Drop(candidate, error.message());
}

void ServerFinder::SendHello(Candidate& candidate, const NetAddress& to) {
  candidate.asked = to;
  candidate.handshake = {auth::Handshake::CreateNonce(), ""};
  candidate.stream = deps_.network.OpenStream(to);
  candidate.stream->Listen({std::bind_front(&ServerFinder::OnAnswer, this, std::ref(candidate)),
                            std::bind_front(&ServerFinder::OnNoAnswer, this, std::ref(candidate))});
  peer::PeerMessage message;
  *message.mutable_hello() = candidate.hello;
  message.mutable_hello()->set_nonce(candidate.handshake.client_nonce);
  message.mutable_hello()->set_job(candidate.handshake.JobTag(secret_));
  candidate.stream->Send(message);
}

void ServerFinder::OnChallenge(Candidate& candidate, const peer::Challenge& challenge) try {
  Expect(std::exchange(candidate.handshake.server_nonce, challenge.nonce()).empty());
  peer::PeerMessage message;
  message.mutable_proof()->set_hmac(
      candidate.handshake.Prove(auth::Handshake::Role::kClient, secret_));
  candidate.stream->Send(message);
} catch (const Error& error) {
  OnNoAnswer(candidate, error.message());
}

void ServerFinder::OnAnswer(Candidate& candidate, const peer::PeerMessage& message) {
  deps_.request_tick();
  if (message.has_challenge()) return OnChallenge(candidate, message.challenge());
  if (!message.has_welcome() && !message.has_refusal())
    return OnNoAnswer(candidate, "sent what this gradbusd cannot read");
  candidate.failed_handshakes = 0;
  try {
    if (message.has_refusal()) throw Read(message.refusal().failure());
    OnWelcome(candidate, message.welcome());
  } catch (const Error& error) {
    // Any other refusal may pass, since a restarted server learns the secret again from its ranks.
    const bool lasts =
        error.code() == ErrorCode::kUnsupported || error.code() == ErrorCode::kMismatch;
    if (lasts && candidates_.size() == 1) listener_.on_refused(error);
    Drop(candidate, error.message());
  }
}

void ServerFinder::OnWelcome(Candidate& candidate, const peer::Welcome& welcome) {
  CheckVersion(welcome.version(), welcome.name(), deps_.options.node_name);
  if (!candidate.handshake.Verify(auth::Handshake::Role::kServer, secret_, welcome.proof().hmac()))
    Throw(ErrorCode::kInvalidArgument, "what listens there does not hold the job's ticket");
  if (!welcome.redirect().empty()) {
    const std::optional<NetAddress> below = NetAddress::Parse(welcome.redirect());
    if (!below || (below->port < kLowestPort && below->port != deps_.options.port))
      Throw(ErrorCode::kInvalidArgument, "it has named no valid port of another daemon");
    candidate.hello.set_redirected(true);
    return SendHello(candidate, *below);
  }
  Parent parent = {std::move(candidate.stream), welcome.daemon(),
                   DescribeNode(welcome.name(), candidate.asked), candidate.hello.route(),
                   candidate.address};
  parent.stream->set_timeout(std::min(deps_.options.timeout, ReadTimeout(welcome.timeout_ms())));
  Stop();
  listener_.on_found(std::move(parent));
}

void ServerFinder::OnNoAnswer(Candidate& candidate, const std::string& cause) {
  deps_.request_tick();
  if (candidate.hello.redirected())
    return Drop(candidate,
                fmt::format("it refers to the daemon at {}, which {}", candidate.asked, cause));
  if (++candidate.failed_handshakes >= kMaxFailedHandshakes && candidates_.size() == 1) {
    candidate.failed_handshakes = 0;
    listener_.on_refused(
        {ErrorCode::kUnsupported,
         fmt::format("what listens at {} {}; give every gradbusd --tls-cert, --tls-key and "
                     "--tls-ca of one authority, or none, and keep other programs off that port",
                     candidate.address, cause)});
  }
  Drop(candidate, cause);
}

void ServerFinder::Drop(Candidate& candidate, const std::string& cause) const {
  candidate.probe.Fail(cause, deps_.network.Now());
  candidate.stream.reset();
}

}  // namespace gradbus::cluster
