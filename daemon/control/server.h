#pragma once

#include <functional>
#include <memory>

#include "base/unique_fd.h"

namespace gradbus::v1 {
class GetStatusResponse;
}

namespace gradbus::control {

// The gRPC control service, on its own threads. It listens nowhere: the daemon accepts connections
// and hands them over.
class Server {
 public:
  // Called on gRPC's threads. Returns false if the daemon is stopping.
  using StatusSource = std::function<bool(v1::GetStatusResponse&)>;

  explicit Server(StatusSource status);
  // Waits for the calls in progress.
  ~Server();

  // Takes a connected, non-blocking stream socket.
  void Serve(UniqueFd connection);

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

}  // namespace gradbus::control
