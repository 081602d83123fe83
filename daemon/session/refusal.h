#pragma once

#include "base/error.h"
#include "shm/socket.h"

namespace gradbus::session {

// Tells the client at `socket` why it gets no session. A failure to send is ignored.
inline void Refuse(int socket, const Error& error) {
  shm::Reply reply;
  reply.error = shm::WireError::Of(error);
  shm::Send(socket, reply);
}

inline Error OutOfDescriptors() {
  return {ErrorCode::kResourceExhausted,
          "gradbusd is out of file descriptors; raise its limit on open files (ulimit -n)"};
}

}  // namespace gradbus::session
