#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "base/net_address.h"
#include "base/unique_fd.h"
#include "daemon/poller.h"

namespace gradbus::cluster {

// A TCP port for the peer service. It is reserved for as long as the door lives, so that tickets
// can name it, but listens only while somebody holds it open. Only the event loop calls it.
class Door : public std::enable_shared_from_this<Door> {
 public:
  // Port 0 is any. Throws if the address is taken or is not this node's. Borrows `poller`.
  Door(Poller& poller, NetAddress address, std::function<void(UniqueFd)> on_connection);

  const NetAddress& address() const { return address_; }
  // It listens until every such hold is gone. Throws if another process listens there.
  std::shared_ptr<void> HoldOpen();

 private:
  void Reserve();
  void Accept();

  Poller& poller_;
  NetAddress address_;
  const std::function<void(UniqueFd)> on_connection_;
  UniqueFd socket_;
  std::optional<Poller::Watch> watch_;
  std::weak_ptr<void> hold_;
};

// A non-blocking TCP socket for that kind of address.
UniqueFd TcpSocket(const NetAddress& address);

}  // namespace gradbus::cluster
