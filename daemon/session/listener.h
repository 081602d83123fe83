#pragma once

#include <string>

#include "base/unique_fd.h"

namespace gradbus::session {

// Holds the right to listen at `socket` for as long as the descriptor is open, in this process or
// a fork. Throws if another daemon has it. A daemon that dies lets go, so the next one knows that
// the socket it finds is stale.
UniqueFd LockSocketPath(const std::string& socket);

// A listening Unix socket. One thread at a time may call it.
class Listener {
 public:
  // Listens at `path`, for anyone who can reach it, and removes it again. The caller holds its
  // lock.
  Listener(std::string path, int type);
  // Takes a socket that the service manager listens on, and leaves its path alone.
  Listener(UniqueFd socket, int type);
  ~Listener();

  int fd() const { return socket_.get(); }

  // Returns no socket if nobody was waiting, or if the daemon had to turn them away.
  UniqueFd Accept();

 private:
  const std::string path_;
  const int type_;
  UniqueFd socket_;
  UniqueFd spare_;  // It is closed when descriptors run out, so that a client can still be told.
};

}  // namespace gradbus::session
