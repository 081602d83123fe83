#pragma once

#include <sys/epoll.h>
#include <sys/stat.h>

#include <mutex>
#include <string>
#include <utility>

#include "base/unique_fd.h"

namespace gradbus::session {

// Throws unless a daemon could create its files at `socket`. It creates nothing.
void CheckSocketPath(const std::string& socket);

// The right to listen at a socket, held by this process or a fork. A daemon that dies lets go, so
// the next one knows that the socket it finds is stale.
class SocketLock {
 public:
  explicit SocketLock(std::string socket) : socket_(std::move(socket)) { Acquire(); }

  // Locks the file, which it creates if need be. Throws if another daemon has locked it.
  void Acquire();
  // Whether the path still leads to the file that it has locked.
  bool InPlace() const;

 private:
  const std::string socket_;
  UniqueFd file_;
};

// A listening Unix socket. One thread may call Accept() while another calls the rest.
class Listener {
 public:
  // Listens at `path`, for anyone who can reach it, and removes it again unless something else has
  // taken its place. The caller holds its lock.
  Listener(std::string path, int type);
  // Takes a socket that the service manager listens on, and leaves its path alone.
  Listener(UniqueFd socket, int type);
  ~Listener();

  // Is readable while a client is waiting. It stays the same when the socket is replaced.
  int fd() const { return epoll_.get(); }

  // Returns no socket if nobody was waiting, or if the daemon had to turn them away.
  UniqueFd Accept();

  // Whether the path still leads to this listener.
  bool InPlace() const;
  // Listens at the path with a new socket. Throws if another daemon listens there.
  void Listen();

 private:
  void Adopt(UniqueFd socket);

  const std::string path_;
  const int type_;
  struct stat file_{};
  const UniqueFd epoll_ = UniqueFd::Checked(epoll_create1(EPOLL_CLOEXEC), "create an epoll set");
  UniqueFd spare_;  // It is closed when descriptors run out, so that a client can still be told.

  std::mutex mutex_;
  UniqueFd socket_;
  UniqueFd previous_;  // Clients may still be waiting at the socket that was replaced.
};

}  // namespace gradbus::session
