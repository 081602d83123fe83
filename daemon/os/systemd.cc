#include "daemon/os/systemd.h"

#include <fcntl.h>

#include <cstddef>
#include <cstdlib>

#include "shm/endpoint.h"

namespace gradbus {
namespace {

constexpr int kFirstPassedDescriptor = 3;

int64_t NumberIn(const char* variable, int64_t fallback) {
  const char* text = secure_getenv(variable);
  return text != nullptr ? std::strtoll(text, nullptr, 10) : fallback;
}

int SocketOption(int socket, int option) {
  int value = 0;
  socklen_t size = sizeof(value);
  getsockopt(socket, SOL_SOCKET, option, &value, &size);
  return value;
}

[[noreturn]] void ThrowWrongSockets() {
  Throw(ErrorCode::kInvalidArgument,
        "the service manager has passed the wrong sockets; give the socket unit Accept=no, "
        "ListenSequentialPacket=PATH and ListenStream=PATH.grpc");
}

}  // namespace

ActivatedSockets ActivatedSockets::Take() {
  ActivatedSockets sockets;
  const int64_t count = NumberIn("LISTEN_PID", 0) == getpid() ? NumberIn("LISTEN_FDS", 0) : 0;
  for (int fd = kFirstPassedDescriptor; fd < kFirstPassedDescriptor + count; ++fd) {
    const bool packets = SocketOption(fd, SO_TYPE) == SOCK_SEQPACKET;
    UniqueFd& place = packets ? sockets.sessions : sockets.control;
    if (place || SocketOption(fd, SO_DOMAIN) != AF_UNIX || SocketOption(fd, SO_ACCEPTCONN) == 0)
      ThrowWrongSockets();
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    place.Reset(fd);
  }
  if (count <= 0) return sockets;
  sockaddr_un address{};
  socklen_t size = sizeof(address) - 1;
  getsockname(sockets.sessions.get(), reinterpret_cast<sockaddr*>(&address), &size);
  sockets.path = address.sun_path;
  if (sockets.path.empty()) ThrowWrongSockets();
  return sockets;
}

Notifier Notifier::FromEnvironment() {
  Notifier notifier;
  const char* address = secure_getenv("NOTIFY_SOCKET");
  if (address == nullptr || *address == '\0') return notifier;
  notifier.address_ = address;
  shm::SocketAddress(notifier.address_);
  if (*address == '@') notifier.address_[0] = '\0';
  notifier.socket_ = UniqueFd::Checked(
      socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "create a socket");
  const int64_t microseconds = NumberIn("WATCHDOG_USEC", 0);
  if (microseconds > 0 && NumberIn("WATCHDOG_PID", getpid()) == getpid())
    notifier.watchdog_.emplace(microseconds);
  return notifier;
}

void Notifier::Send(std::string_view assignments) const {
  if (!socket_) return;
  const sockaddr_un address = shm::SocketAddress(address_);
  sendto(socket_.get(), assignments.data(), assignments.size(), MSG_NOSIGNAL,
         reinterpret_cast<const sockaddr*>(&address),
         offsetof(sockaddr_un, sun_path) + address_.size());
}

}  // namespace gradbus
