// The TCP sockets under the peer service.
#pragma once

#include <functional>
#include <list>
#include <optional>

#include "base/unique_fd.h"
#include "daemon/cluster/peer_network.h"
#include "daemon/loop/poller.h"

namespace gradbus::cluster {

// A peer port. It tells gRPC streams from data connections by their first byte.
class TcpListener final : public PeerListener {
 public:
  // These get the accepted sockets, which do not block.
  struct Handlers {
    std::function<void(UniqueFd)> on_stream;
    std::function<void(UniqueFd)> on_data;
  };

  // Borrows `poller`.
  TcpListener(Poller& poller, NetAddress address, Handlers handlers);

  const NetAddress& address() const override { return address_; }

 private:
  // A connection that has sent nothing yet.
  struct Silent {
    UniqueFd socket;
    Time accepted;
    std::optional<Poller::Watch> watch;
  };

  void Listen() override;
  void StopListening() override;
  void Reserve();
  void Accept();
  void Dispatch(std::list<Silent>::iterator connection);

  Poller& poller_;
  NetAddress address_;
  const Handlers handlers_;
  UniqueFd socket_;
  std::optional<Poller::Watch> watch_;
  std::list<Silent> silent_;  // The oldest is first.
};

PeerNetwork::ConnectAttempt TryTcpConnect(const NetAddress& address);

}  // namespace gradbus::cluster
