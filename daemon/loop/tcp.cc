#include "daemon/loop/tcp.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cerrno>

namespace gradbus {
namespace {

UniqueFd WithoutDelay(UniqueFd socket) {
  const int on = 1;
  if (socket) setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return socket;
}

}  // namespace

UniqueFd OpenTcpSocket(const NetAddress& address) {
  return WithoutDelay(UniqueFd::Checked(
      socket(address.ipv6() ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
      "create a TCP socket"));
}

int StartConnecting(const UniqueFd& socket, const NetAddress& address) {
  const sockaddr_storage storage = address.ToSocket();
  const bool connected =
      connect(socket.get(), reinterpret_cast<const sockaddr*>(&storage), sizeof(storage)) == 0;
  return connected || errno == EINPROGRESS ? 0 : errno;
}

UniqueFd AcceptTcp(const UniqueFd& listener) {
  return WithoutDelay(
      UniqueFd(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)));
}

}  // namespace gradbus
