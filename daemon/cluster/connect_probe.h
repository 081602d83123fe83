#pragma once

#include <string>
#include <utility>

#include "daemon/cluster/peer_network.h"

namespace gradbus::cluster {

// Tries to connect to an address until something listens there. gRPC itself would back off for
// seconds, and would not tell a server that is not up yet from one that it cannot talk to.
class ConnectProbe {
 public:
  // Borrows `network`.
  ConnectProbe(PeerNetwork& network, NetAddress address)
      : network_(network), address_(std::move(address)) {}

  // Returns whether a connection has just succeeded. If not, call it again at next_poll().
  bool Poll(Time now);
  Time next_poll() const { return next_poll_; }
  const std::string& last_error() const { return last_error_; }
  // Records a failure, which may have come after a successful connection, and backs off.
  void Fail(std::string error, Time now);
  // Ends the attempt and the backoff.
  void Reset() {
    attempt_ = nullptr;
    backoff_ = {};
  }

 private:
  PeerNetwork& network_;
  const NetAddress address_;
  PeerNetwork::ConnectAttempt attempt_;
  Time attempt_started_;
  Time next_poll_;
  Clock::duration backoff_{};
  std::string last_error_ = "no answer";
};

}  // namespace gradbus::cluster
