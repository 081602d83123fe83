// The paths at which daemons listen, and the functions that connect to one.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <chrono>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/unique_fd.h"

namespace gradbus::shm {

inline constexpr const char* kSystemSocket = "/run/gradbus/gradbusd.sock";

// A daemon that answers nothing for this long counts as frozen.
inline constexpr std::chrono::seconds kDaemonTimeout{30};

// Returns $GRADBUS_SOCKET, unless it is unset or empty.
std::optional<std::string> SocketFromEnvironment();

// These return the folder and the socket of this user's private daemon, under $TMPDIR or /tmp. The
// socket's name holds the protocol version, so each installed version starts a daemon of its own.
std::string PrivateFolder();
std::string PrivateSocket();

// Throws if the private folder exists and anyone but this user could have put a socket in it.
void CheckPrivateFolder();

// Returns the gRPC socket of the daemon whose sessions use `socket`.
inline std::string ControlSocket(const std::string& socket) { return socket + ".grpc"; }

// Returns the address of the Unix socket at `path`. Throws if the path is too long.
sockaddr_un SocketAddress(const std::string& path);

struct ConnectResult {
  // Whether the failure only means that no daemon runs there.
  bool no_listener() const { return error == ENOENT || error == ECONNREFUSED; }

  UniqueFd socket;
  int error = 0;  // The errno, if there is no socket.
};
ConnectResult ConnectSocket(const std::string& path, int type);

// Says why dialing `path` failed with `error`, and what to do about it.
Error ConnectError(const std::string& path, int error);

// Returns the process and user at the other end of `socket`, as the kernel recorded them.
ucred PeerCredentials(int socket);

}  // namespace gradbus::shm
