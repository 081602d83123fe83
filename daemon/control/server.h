#pragma once

#include <functional>
#include <memory>

#include "base/unique_fd.h"

namespace gradbus::v1 {
class DiagnoseRequest;
class DiagnoseResponse;
class GetStatusResponse;
}  // namespace gradbus::v1

namespace gradbus::control {

// The gRPC control service, on its own threads. It listens nowhere: the daemon accepts connections
// and hands them over.
class Server {
 public:
  // These are called on gRPC's threads, and return false if the daemon is stopping.
  struct Sources {
    std::function<bool(v1::GetStatusResponse&)> status;
    std::function<bool(const v1::DiagnoseRequest&, v1::DiagnoseResponse&)> diagnosis;
  };

  explicit Server(Sources sources);
  // Waits for the calls in progress.
  ~Server();

  // Takes a connected, non-blocking stream socket.
  void Serve(UniqueFd connection);

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

}  // namespace gradbus::control
