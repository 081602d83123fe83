// Opens TCP sockets that do not block, and send without delay.
#pragma once

#include "base/net_address.h"
#include "base/unique_fd.h"

namespace gradbus {

// A daemon's peer port takes gRPC streams and data connections. The latter begin with this byte,
// with which neither HTTP/2 nor TLS does.
inline constexpr char kDataConnectionByte = '\xD7';

// Returns a socket for the family of `address`.
UniqueFd OpenTcpSocket(const NetAddress& address);
// Starts to connect, and returns 0 or an errno value. A later failure shows in the next write.
int StartConnecting(const UniqueFd& socket, const NetAddress& address);
// Returns no socket if nobody is waiting.
UniqueFd AcceptTcp(const UniqueFd& listener);

}  // namespace gradbus
