#include "daemon/cluster/tcp.h"

#include <poll.h>

#include <utility>

#include "daemon/loop/tcp.h"

namespace gradbus::cluster {
namespace {

// A connection that stays silent gives way to a newer one after this long, or among this many.
constexpr std::chrono::seconds kMaxSilence{30};
constexpr size_t kMaxSilent = size_t{2} * kMaxNodesPerGroup;

[[noreturn]] void ThrowCannotListen(const NetAddress& address, int error) {
  Throw(ErrorCode::kDaemonUnavailable,
        "cannot listen for other nodes at {}: {}; choose another --interface or --peer-port",
        address, DescribeErrno(error));
}

}  // namespace

TcpListener::TcpListener(Poller& poller, NetAddress address, Handlers handlers)
    : poller_(poller), address_(std::move(address)), handlers_(std::move(handlers)) {
  Reserve();
}

void TcpListener::Reserve() {
  UniqueFd socket = OpenTcpSocket(address_);
  // Otherwise the connections of a daemon that has just exited would block its port.
  const int on = 1;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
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
  silent_.clear();
  socket_.Reset();
  Reserve();
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): Listen() tries again.
}

void TcpListener::Accept() {
  while (UniqueFd socket = AcceptTcp(socket_)) {
    const Time now = Clock::now();
    while (!silent_.empty() &&
           (silent_.size() >= kMaxSilent || now - silent_.front().accepted > kMaxSilence)) {
      silent_.pop_front();
    }
    const auto connection = silent_.emplace(silent_.end(), std::move(socket), now);
    try {
      connection->watch.emplace(poller_, connection->socket.get(), /*edge_triggered=*/false,
                                [this, connection] { Dispatch(connection); });
    } catch (const Error&) {
      silent_.erase(connection);
    }
  }
}

void TcpListener::Dispatch(std::list<Silent>::iterator connection) {
  connection->watch.reset();
  UniqueFd socket = std::move(connection->socket);
  silent_.erase(connection);
  char first = 0;
  if (recv(socket.get(), &first, 1, MSG_PEEK) != 1) return;
  if (first != kDataConnectionByte) return handlers_.on_stream(std::move(socket));
  if (recv(socket.get(), &first, 1, 0) == 1) handlers_.on_data(std::move(socket));
}

PeerNetwork::ConnectAttempt TryTcpConnect(const NetAddress& address) {
  UniqueFd socket = OpenTcpSocket(address);
  if (const int error = StartConnecting(socket, address)) return [error] { return error; };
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
