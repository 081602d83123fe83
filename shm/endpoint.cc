#include "shm/endpoint.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "shm/protocol.h"

namespace gradbus::shm {
namespace {

std::optional<std::string> Variable(const char* name) {
  const char* value = secure_getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::string ExplainConnectError(const std::string& path, int error) {
  struct stat status{};
  const bool visible = stat(path.c_str(), &status) == 0;
  if (visible && !S_ISSOCK(status.st_mode)) {
    return "that is not a socket; name the path that gradbusd was given with --socket";
  }
  switch (error) {
    case ENOENT:
      return "it is not running; start gradbusd, or unset GRADBUS_SOCKET to get a private daemon";
    case ECONNREFUSED:
      return "the socket is stale, left by a daemon that has exited; start gradbusd again";
    case EACCES:
      return fmt::format(
          "it is another user's, and user {} may not use it; ask for access to the socket and its "
          "folder, or run your own daemon",
          geteuid());
    case EAGAIN:
      return "it accepts no connections; check whether its process is stopped";
    case EPROTOTYPE:
      return "that is another kind of socket; name the path that gradbusd was given with --socket";
    default:
      return DescribeErrno(error);
  }
}

}  // namespace

std::optional<std::string> SocketFromEnvironment() { return Variable("GRADBUS_SOCKET"); }

std::string PrivateFolder() {
  return fmt::format("{}/gradbus-{}", Variable("TMPDIR").value_or("/tmp"), geteuid());
}

std::string PrivateSocket() {
  return fmt::format("{}/gradbusd-{}.sock", PrivateFolder(), kProtocol);
}

void CheckPrivateFolder() {
  const std::string folder = PrivateFolder();
  struct stat status{};
  if (lstat(folder.c_str(), &status) != 0) return;
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
      (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    Throw(ErrorCode::kDaemonUnavailable,
          "{:?} must be a folder that only user {} can enter, but it belongs to user {} and has "
          "mode {:o}; remove it, or set TMPDIR to another folder",
          folder, geteuid(), status.st_uid, status.st_mode & ALLPERMS);
  }
}

sockaddr_un SocketAddress(const std::string& path) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  if (path.empty() || path.size() >= sizeof(address.sun_path)) {
    Throw(ErrorCode::kInvalidArgument,
          "the socket path {:?} has {} bytes, but Linux allows 1 to {}; choose a shorter path or "
          "TMPDIR",
          path, path.size(), sizeof(address.sun_path) - 1);
  }
  path.copy(address.sun_path, path.size());
  return address;
}

ConnectResult ConnectSocket(const std::string& path, int type) {
  const sockaddr_un address = SocketAddress(path);
  UniqueFd fd = UniqueFd::Checked(socket(AF_UNIX, type | SOCK_CLOEXEC, 0), "create a socket");
  // Bounds connect(), which blocks once a frozen daemon's backlog is full.
  const timeval timeout = {.tv_sec = kDaemonTimeout.count(), .tv_usec = 0};
  setsockopt(fd.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
  if (TEMP_FAILURE_RETRY(
          connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address))) != 0) {
    return {UniqueFd(), errno};
  }
  return {std::move(fd), 0};
}

Error ConnectError(const std::string& path, int error) {
  return {ErrorCode::kDaemonUnavailable,
          fmt::format("cannot reach gradbusd at {:?}: {}", path, ExplainConnectError(path, error))};
}

ucred PeerCredentials(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    ThrowSystemError(errno, "learn who is at the other end of the socket");
  }
  return peer;
}

}  // namespace gradbus::shm
