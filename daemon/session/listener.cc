#include "daemon/session/listener.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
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

}  // namespace

UniqueFd LockSocketPath(const std::string& socket) {
  // The file stays behind: removing it would let two daemons lock two files of one name.
  UniqueFd lock(open((socket + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock) ThrowCannotListen(socket, errno);
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    Throw(ErrorCode::kInvalidArgument,
          "another gradbusd is listening at {:?}; stop it, or choose another --socket", socket);
  }
  return lock;
}

Listener::Listener(std::string path, int type)
    : path_(std::move(path)),
      type_(type),
      socket_(UniqueFd::Checked(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                                "create a socket")),
      spare_(fcntl(fd(), F_DUPFD_CLOEXEC, 0)) {
  const sockaddr_un address = shm::SocketAddress(path_);
  struct stat status{};
  if (lstat(path_.c_str(), &status) == 0) {
    if (!S_ISSOCK(status.st_mode)) {
      Throw(ErrorCode::kInvalidArgument,
            "{:?} exists and is not a socket; move it away, or choose another --socket", path_);
    }
    unlink(path_.c_str());
  }
  if (bind(fd(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      chmod(path_.c_str(), 0666) != 0 || listen(fd(), SOMAXCONN) != 0) {
    ThrowCannotListen(path_, errno);
  }
}

Listener::Listener(UniqueFd socket, int type)
    : type_(type), socket_(std::move(socket)), spare_(fcntl(fd(), F_DUPFD_CLOEXEC, 0)) {
  fcntl(fd(), F_SETFL, O_NONBLOCK);
}

Listener::~Listener() {
  if (!path_.empty()) unlink(path_.c_str());
}

UniqueFd Listener::Accept() {
  const auto accept = [this] {
    return UniqueFd(accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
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
