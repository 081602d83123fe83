// The paths at which daemons listen, and the functions that connect to one.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/unique_fd.h"

namespace gradbus::shm {

inline constexpr const char* kSystemSocket = "/run/gradbus/gradbusd.sock";

// A daemon that answers nothing for this long counts as frozen.
inline constexpr std::chrono::seconds kDaemonTimeout{30};

// How long a private daemon outlives its last client. A launcher can restart a job in that time.
inline constexpr std::chrono::seconds kPrivateIdleExit{5};

// Returns $GRADBUS_SOCKET, unless it is unset or empty.
std::optional<std::string> SocketFromEnvironment();

// Returns the folder of this user's private daemons, under $TMPDIR or /tmp.
std::string PrivateFolder();
// Returns the socket of the private daemon whose settings have that hash. Its name also holds the
// protocol version, so each installed version starts daemons of its own.
std::string PrivateSocket(uint32_t settings_hash);
// Returns the sockets of the private daemons that are running or have run, in order.
std::vector<std::string> PrivateSockets();
// Returns the file that says with which settings the private daemon at `socket` was started.
inline std::string SettingsFile(const std::string& socket) { return socket + ".settings"; }

// Throws if the private folder exists and anyone but this user could have put a socket in it.
void CheckPrivateFolder();
// Does the same, after creating the folder if it is missing.
void CreatePrivateFolder();

// Returns the number that tells the daemon at `socket` from others, and that survives a restart.
// Its upper half identifies the node.
uint64_t DaemonAddress(const std::string& socket);

// Returns an address that is no file, so that no cleaner can remove it. A connection to it has the
// daemon of `socket` put its files back, and the daemon closes the connection when it is done.
sockaddr_un RestoreAddress(const std::string& socket);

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
