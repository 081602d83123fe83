#include "daemon/socket_restorer.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <utility>

#include "daemon/os/log.h"
#include "shm/endpoint.h"

namespace gradbus {
namespace {

// How long the files must have been gone. `rm -r` would fail if they came back while it ran.
constexpr Milliseconds kSettleTime{250};
// How often it checks after a repair has failed, or if it cannot watch the folder.
constexpr Milliseconds kRetryInterval{1000};
constexpr Milliseconds kNoTimeout{-1};

// Returns no socket if the name is taken. Clients then find the socket only after kSettleTime.
UniqueFd ListenForRequests(const std::string& path) {
  UniqueFd listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const sockaddr_un address = shm::RestoreAddress(path);
  if (bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return {};
  }
  return listener;
}

}  // namespace

SocketRestorer::SocketRestorer(std::string socket, session::SocketLock& lock,
                               std::vector<session::Listener*> listeners,
                               std::function<void()> on_restored)
    : socket_(std::move(socket)),
      folder_(std::filesystem::path(socket_).parent_path()),
      lock_(lock),
      listeners_(std::move(listeners)),
      on_restored_(std::move(on_restored)),
      stop_(UniqueFd::Checked(eventfd(0, EFD_CLOEXEC), "create an eventfd")),
      changes_(inotify_init1(IN_CLOEXEC | IN_NONBLOCK)),
      requests_(ListenForRequests(socket_)) {
  stat(folder_.c_str(), &folder_status_);
  thread_ = std::thread(&SocketRestorer::Run, this);
}

SocketRestorer::~SocketRestorer() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void SocketRestorer::Run() {
  pthread_setname_np(pthread_self(), "gradbusd-socket");
  while (!stopping_) {
    try {
      // The watch comes before the check, so that no change falls between them.
      const bool watched = WatchFolders();
      if (Intact()) {
        last_error_.clear();
        stat(folder_.c_str(), &folder_status_);
        Wait(watched ? kNoTimeout : kRetryInterval, /*for_changes=*/true);
        // This limits the work in a busy folder, such as /tmp.
        Wait(kSettleTime, /*for_changes=*/false);
      } else {
        Wait(last_error_.empty() ? kSettleTime : kRetryInterval, /*for_changes=*/false);
        if (!stopping_) Restore();
      }
    } catch (const std::bad_alloc&) {
      std::this_thread::sleep_for(kRetryInterval);
    }
  }
}

void SocketRestorer::Wait(Milliseconds timeout, bool for_changes) {
  std::array<pollfd, 3> watched = {{{stop_.get(), POLLIN, 0},
                                    {requests_.get(), POLLIN, 0},
                                    {for_changes ? changes_.get() : -1, POLLIN, 0}}};
  poll(watched.data(), watched.size(), static_cast<int>(timeout.count()));
  stopping_ = watched[0].revents != 0;
  if (watched[1].revents == 0 || stopping_) return;
  // The client waits until this connection closes.
  const UniqueFd client(accept4(requests_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (client) return Restore();
  // The daemon is out of descriptors, and the request stays readable.
  std::this_thread::sleep_for(kSettleTime);
}

bool SocketRestorer::WatchFolders() const {
  std::array<char, 4096> events{};
  while (read(changes_.get(), events.data(), events.size()) > 0) {
  }
  for (std::filesystem::path above = folder_; above.has_relative_path();) {
    above = above.parent_path();
    inotify_add_watch(changes_.get(), above.c_str(), IN_MOVE_SELF);
  }
  return inotify_add_watch(changes_.get(), folder_.c_str(),
                           IN_DELETE | IN_MOVE | IN_MOVE_SELF | IN_ATTRIB) >= 0;
}

bool SocketRestorer::Intact() const {
  return lock_.InPlace() && std::ranges::all_of(listeners_, &session::Listener::InPlace);
}

void SocketRestorer::Restore() try {
  if (Intact()) return;
  RestoreFolder();
  if (!lock_.InPlace()) lock_.Acquire();
  for (session::Listener* listener : listeners_) {
    if (!listener->InPlace()) listener->Listen();
  }
  on_restored_();
  last_error_.clear();
  Log(LogLevel::kWarning,
      fmt::format("something removed the files of the socket {:?}; they are back", socket_));
} catch (const Error& error) {
  if (std::exchange(last_error_, error.message()) == error.message()) return;
  Log(LogLevel::kError,
      "the socket has gone, and new clients cannot reach this daemon until it "
      "is back: " +
          error.message());
}

// The folder decides who may connect, so it gets its old owner and mode, or stays private.
void SocketRestorer::RestoreFolder() const {
  if (mkdir(folder_.c_str(), 0700) == 0) {
    const bool same_group =
        chown(folder_.c_str(), folder_status_.st_uid, folder_status_.st_gid) == 0 ||
        chown(folder_.c_str(), geteuid(), folder_status_.st_gid) == 0;
    chmod(folder_.c_str(), folder_status_.st_mode & (same_group ? ALLPERMS : ALLPERMS & ~S_IRWXG));
  }
  struct stat status{};
  if (lstat(folder_.c_str(), &status) != 0) {
    const int error = errno;
    Throw(ErrorCode::kDaemonUnavailable, "cannot create {:?}: {}; create that folder", folder_,
          DescribeErrno(error));
  }
  if (status.st_uid != folder_status_.st_uid && status.st_uid != geteuid() && status.st_uid != 0) {
    Throw(ErrorCode::kDaemonUnavailable, "{:?} now belongs to user {}; remove it", folder_,
          status.st_uid);
  }
}

}  // namespace gradbus
