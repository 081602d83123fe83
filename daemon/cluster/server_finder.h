#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "daemon/auth/handshake.h"
#include "daemon/cluster/connect_probe.h"
#include "daemon/cluster/rendezvous.h"

namespace gradbus::cluster {

// Finds a client's parent in its job's tree. It tries the server that the ticket names and the
// standbys, and follows the redirects of whichever answers first. Only the event loop calls it.
class ServerFinder {
 public:
  struct Parent {
    std::unique_ptr<PeerStream> stream;  // Both ends have proved that they hold the secret.
    uint64_t daemon = 0;
    std::string name;
    uint64_t route = 0;  // This daemon's.
    NetAddress server;   // Where the search began.
  };
  // A session that has lost its way to the server at that address.
  struct Resumption {
    NetAddress server;
    uint64_t session = 0;
    uint64_t received = 0;
  };
  struct Listener {
    std::function<void(Parent)> on_found;
    // Says that trying again will not help. The finder does so all the same.
    std::function<void(const Error&)> on_refused;
  };

  // Borrows `dependencies` and `secret`.
  ServerFinder(const Rendezvous::Dependencies& dependencies, const std::string& secret,
               const NetAddress& server, Listener listener);

  const NetAddress& ticket_address() const { return candidates_.front().address; }
  // Returns why the server that the ticket names has not answered.
  const std::string& last_error() const { return candidates_.front().probe.last_error(); }

  // Goes on with the handshakes that have begun, and begins more if a parent is `wanted`. With a
  // resumption, it tries only that server. Returns when to call it next.
  Time Tick(Time now, bool wanted, const std::optional<Resumption>& resumption);
  // Has all candidates wait a moment, since the last server was lost for that cause.
  void BackOff(const std::string& cause);
  // Ends the handshakes.
  void Stop();

 private:
  // A daemon that may be the job's server.
  struct Candidate {
    Candidate(PeerNetwork& network, const NetAddress& at) : address(at), probe(network, at) {}

    const NetAddress address;
    ConnectProbe probe;
    peer::Hello hello;
    NetAddress asked;  // The candidate itself, or a daemon below it.
    auth::Handshake handshake;
    std::unique_ptr<PeerStream> stream;  // It has been sent the Hello.
    int failed_handshakes = 0;           // Connections in a row on which no gradbusd answered.
  };

  void UpdateCandidates(const std::optional<Resumption>& resumption);
  void Begin(Candidate& candidate, const std::optional<Resumption>& resumption);
  void SendHello(Candidate& candidate, const NetAddress& to);
  void OnChallenge(Candidate& candidate, const peer::Challenge& challenge);
  void OnAnswer(Candidate& candidate, const peer::PeerMessage& message);
  void OnWelcome(Candidate& candidate, const peer::Welcome& welcome);
  void OnNoAnswer(Candidate& candidate, const std::string& cause);
  void Drop(Candidate& candidate, const std::string& cause) const;

  const Rendezvous::Dependencies& deps_;
  const std::string& secret_;
  const Listener listener_;
  std::list<Candidate> candidates_;  // The first is the one that the ticket names.
};

}  // namespace gradbus::cluster
