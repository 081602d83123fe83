#include "daemon/session/listener.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>
#include <utility>

#include "base/error.h"
#include "daemon/session/refusal.h"
#include "shm/endpoint.h"

namespace gradbus::session {
namespace {

[[noreturn]] void ThrowCannotListen(const std::string& path, int error) {
  Throw(ErrorCode::kInvalidArgument,
        "cannot listen at {:?}: {}; give --socket a path in a folder that you can write", path,
        DescribeErrno(error));
}

[[noreturn]] void ThrowTaken(const std::string& path) {
  Throw(ErrorCode::kInvalidArgument,
        "another gradbusd is listening at {:?}; stop it, or choose another --socket", path);
}

void CheckSocketOrAbsent(const std::string& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0 || S_ISSOCK(status.st_mode)) return;
  Throw(ErrorCode::kInvalidArgument,
        "{:?} exists and is not a socket; move it away, or choose another --socket", path);
}

// The caller keeps the file open, so its inode number cannot have been used again.
bool LeadsTo(const std::string& path, const struct stat& file) {
  struct stat found{};
  return lstat(path.c_str(), &found) == 0 && found.st_dev == file.st_dev &&
         found.st_ino == file.st_ino;
}

}  // namespace

void CheckSocketPath(const std::string& socket) {
  shm::SocketAddress(shm::ControlSocket(socket));
  CheckSocketOrAbsent(socket);
  CheckSocketOrAbsent(shm::ControlSocket(socket));
  // The daemon creates the socket's folder, but none above it.
  std::filesystem::path folder = std::filesystem::path(socket).parent_path();
  if (access(folder.c_str(), F_OK) != 0 && errno == ENOENT) folder = folder.parent_path();
  if (faccessat(AT_FDCWD, (folder / ".").c_str(), W_OK | X_OK, AT_EACCESS) != 0)
    ThrowCannotListen(socket, errno);
}

void SocketLock::Acquire() {
  // The file stays behind: removing it would let two daemons lock two files of one name.
  UniqueFd file(open((socket_ + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file) ThrowCannotListen(socket_, errno);
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) ThrowTaken(socket_);
  file_ = std::move(file);
}

bool SocketLock::InPlace() const {
  struct stat status{};
  return fstat(file_.get(), &status) == 0 && LeadsTo(socket_ + ".lock", status);
}

Listener::Listener(std::string path, int type)
    : path_(std::move(path)), type_(type), spare_(fcntl(fd(), F_DUPFD_CLOEXEC, 0)) {
  Listen();
}

Listener::Listener(UniqueFd socket, int type)
    : type_(type), spare_(fcntl(fd(), F_DUPFD_CLOEXEC, 0)) {
  fcntl(socket.get(), F_SETFL, O_NONBLOCK);
  Adopt(std::move(socket));
}

Listener::~Listener() {
  if (!path_.empty() && InPlace()) unlink(path_.c_str());
}

bool Listener::InPlace() const { return path_.empty() || LeadsTo(path_, file_); }

void Listener::Listen() {
  const sockaddr_un storage = shm::SocketAddress(path_);
  const auto* address = reinterpret_cast<const sockaddr*>(&storage);
  const auto create = [this] {
    return UniqueFd::Checked(socket(AF_UNIX, type_ | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                             "create a socket");
  };
  CheckSocketOrAbsent(path_);
  // Holding the lock is no proof that the socket is stale, since its daemon's may have been
  // removed.
  if (connect(create().get(), address, sizeof(storage)) == 0 || errno == EAGAIN) ThrowTaken(path_);
  UniqueFd listener = create();
  unlink(path_.c_str());
  struct stat file{};
  if (bind(listener.get(), address, sizeof(storage)) != 0 || lstat(path_.c_str(), &file) != 0 ||
      chmod(path_.c_str(), 0666) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    ThrowCannotListen(path_, errno);
  }
  Adopt(std::move(listener));
  file_ = file;
}

void Listener::Adopt(UniqueFd socket) {
  const std::scoped_lock lock(mutex_);
  epoll_event event = {.events = EPOLLIN, .data = {.fd = socket.get()}};
  if (epoll_ctl(fd(), EPOLL_CTL_ADD, socket.get(), &event) != 0)
    ThrowSystemError(errno, "watch a socket");
  previous_ = std::exchange(socket_, std::move(socket));
}

UniqueFd Listener::Accept() {
  const std::scoped_lock lock(mutex_);
  epoll_event ready{};
  if (epoll_wait(fd(), &ready, 1, 0) != 1) return {};
  const auto accept = [&ready] {
    return UniqueFd(accept4(ready.data.fd, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  };
  UniqueFd socket = accept();
  if (socket || (errno != EMFILE && errno != ENFILE)) return socket;

  spare_.Reset();
  if (const UniqueFd refused = accept(); refused && type_ == SOCK_SEQPACKET) {
    Refuse(refused.get(), OutOfDescriptors());
  }
  spare_.Reset(fcntl(fd(), F_DUPFD_CLOEXEC, 0));
  return {};
}

}  // namespace gradbus::session
