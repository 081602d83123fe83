#include "daemon/cluster/tcp.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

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

UniqueFd TcpSocket(const NetAddress& address) {
  return UniqueFd::Checked(
      socket(address.ipv6() ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
      "create a TCP socket");
}

}  // namespace

TcpListener::TcpListener(Poller& poller, NetAddress address,
                         std::function<void(UniqueFd)> on_connection)
    : poller_(poller), address_(std::move(address)), on_connection_(std::move(on_connection)) {
  Reserve();
}

void TcpListener::Reserve() {
  UniqueFd socket = TcpSocket(address_);
  // Otherwise the connections of a daemon that has just exited would block its port.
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

void TcpListener::Listen() {
  if (!socket_) Reserve();
  if (listen(socket_.get(), SOMAXCONN) != 0) ThrowCannotListen(address_, errno);
  // The watch is edge-triggered, or a daemon that is out of descriptors would spin.
  watch_.emplace(poller_, socket_.get(), /*edge_triggered=*/true, [this] { Accept(); });
}

void TcpListener::StopListening() try {
  watch_.reset();
  socket_.Reset();
  Reserve();
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): Listen() tries again.
}

void TcpListener::Accept() {
  while (
      UniqueFd connection{accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    Enable(connection, IPPROTO_TCP, TCP_NODELAY);
    on_connection_(std::move(connection));
  }
}

PeerNetwork::ConnectAttempt TryTcpConnect(const NetAddress& address) {
  UniqueFd socket = TcpSocket(address);
  const sockaddr_storage storage = address.ToSocket();
  if (connect(socket.get(), reinterpret_cast<const sockaddr*>(&storage), sizeof(storage)) != 0 &&
      errno != EINPROGRESS) {
    return [error = errno] { return error; };
  }
  return [socket = std::move(socket)]() -> std::optional<int> {
    pollfd writable = {.fd = socket.get(), .events = POLLOUT, .revents = 0};
    if (poll(&writable, 1, 0) <= 0) return std::nullopt;
    int error = 0;
    socklen_t size = sizeof(error);
    getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    return error;
  };
}

}  // namespace gradbus::cluster
