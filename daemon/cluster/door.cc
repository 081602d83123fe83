#include "daemon/cluster/door.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <utility>

namespace gradbus::cluster {
namespace {

void Enable(const UniqueFd& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof(on));
}

[[noreturn]] void ThrowCannotListen(const NetAddress& address, int error) {
  Throw(ErrorCode::kDaemonUnavailable,
        "cannot listen for other nodes at {}: {}; choose another --interface or --peer-port",
        address, DescribeErrno(error));
}

}  // namespace

UniqueFd TcpSocket(const NetAddress& address) {
  return UniqueFd::Checked(
      socket(address.ipv6() ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
      "create a TCP socket");
}

Door::Door(Poller& poller, NetAddress address, std::function<void(UniqueFd)> on_connection)
    : poller_(poller), address_(std::move(address)), on_connection_(std::move(on_connection)) {
  Reserve();
}

void Door::Reserve() {
  UniqueFd socket = TcpSocket(address_);
  // Or the connections of a daemon that has just exited would block its port.
  Enable(socket, SOL_SOCKET, SO_REUSEADDR);
  sockaddr_storage storage = address_.ToSocket();
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  if (bind(socket.get(), address, size) != 0 || getsockname(socket.get(), address, &size) != 0) {
    ThrowCannotListen(address_, errno);
  }
  address_ = NetAddress::Of(*address).value_or(address_);
  socket_ = std::move(socket);
}

std::shared_ptr<void> Door::HoldOpen() {
  if (std::shared_ptr<void> hold = hold_.lock()) return hold;
  if (!socket_) Reserve();
  if (listen(socket_.get(), SOMAXCONN) != 0) ThrowCannotListen(address_, errno);
  // By edges, or a daemon that is out of descriptors would spin.
  watch_.emplace(poller_, socket_.get(), /*edge_triggered=*/true, [this] { Accept(); });
  const std::shared_ptr<void> hold(this, [self = shared_from_this()](Door*) mutable {
    const std::shared_ptr<Door> door = std::move(self);
    door->watch_.reset();
    door->socket_.Reset();
    try {
      door->Reserve();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next hold tries again.
    }
  });
  hold_ = hold;
  return hold;
}

void Door::Accept() {
  while (
      UniqueFd connection{accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    Enable(connection, IPPROTO_TCP, TCP_NODELAY);
    on_connection_(std::move(connection));
  }
}

}  // namespace gradbus::cluster
