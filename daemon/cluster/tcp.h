// The TCP sockets under the peer service.
#pragma once

#include <functional>
#include <optional>

#include "base/unique_fd.h"
#include "daemon/cluster/peer_network.h"
#include "daemon/loop/poller.h"

namespace gradbus::cluster {

class TcpListener final : public PeerListener {
 public:
  // Borrows `poller`. `on_connection` gets each accepted socket, which does not block.
  TcpListener(Poller& poller, NetAddress address, std::function<void(UniqueFd)> on_connection);

  const NetAddress& address() const override { return address_; }

 private:
  void Listen() override;
  void StopListening() override;
  void Reserve();
  void Accept();

  Poller& poller_;
  NetAddress address_;
  const std::function<void(UniqueFd)> on_connection_;
  UniqueFd socket_;
  std::optional<Poller::Watch> watch_;
};

PeerNetwork::ConnectAttempt TryTcpConnect(const NetAddress& address);

}  // namespace gradbus::cluster
