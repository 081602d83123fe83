#include "shm/endpoint.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "base/file_text.h"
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
  std::error_code ignored;
  const auto parent = std::filesystem::absolute(Variable("TMPDIR").value_or("/tmp"), ignored);
  return parent / fmt::format("gradbus-{}", geteuid());
}

std::string PrivateSocket(uint32_t settings_hash) {
  return fmt::format("{}/gradbusd-{}-{:08x}.sock", PrivateFolder(), kProtocol, settings_hash);
}

std::vector<std::string> PrivateSockets() {
  CheckPrivateFolder();
  const std::string prefix = fmt::format("gradbusd-{}-", kProtocol);
  std::set<std::string> sockets;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(PrivateFolder(), absent)) {
    std::filesystem::path path = entry.path();
    if (path.extension() != ".sock") path.replace_extension();
    if (path.extension() == ".sock" && path.filename().string().starts_with(prefix))
      sockets.insert(path);
  }
  return {sockets.begin(), sockets.end()};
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

void CreatePrivateFolder() {
  const std::string folder = PrivateFolder();
  if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) {
    const int error = errno;
    Throw(ErrorCode::kDaemonUnavailable,
          "cannot create {:?} for a private daemon: {}; set TMPDIR to a folder you can write",
          folder, DescribeErrno(error));
  }
  CheckPrivateFolder();
}

uint64_t DaemonAddress(const std::string& socket) {
  const std::string boot_id = ReadFileText("/proc/sys/kernel/random/boot_id");
  // Containers share a boot, and may have their sockets at the same path.
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  const std::hash<std::string> hash;
  return (hash(boot_id + std::to_string(network.st_ino)) << 32) | (hash(socket) >> 32);
}

sockaddr_un RestoreAddress(const std::string& socket) {
  return SocketAddress(
      fmt::format("{}gradbusd-restore-{:x}", '\0', std::hash<std::string>()(socket)));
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
