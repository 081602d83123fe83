#pragma once

#include <memory>
#include <string>

#include "base/net_address.h"
#include "base/tls_files.h"
#include "base/unique_fd.h"
#include "daemon/control/caller.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace gradbus::control {

// Where to listen for TCP, and the contents of PEM files.
struct TcpOptions {
  NetAddress address;
  TlsFiles tls;
};

// A gRPC server with the control, health and reflection services, all of whose calls come from one
// caller. gRPC does not tell a call which connection it came by, so callers cannot share one.
class Service {
 public:
  // It listens only if given `tcp`, and throws if it cannot.
  Service(std::shared_ptr<grpc::Service> handler, const TcpOptions* tcp);
  // Cancels the calls in progress, and waits for them.
  ~Service();

  uint16_t port() const { return port_; }
  // Takes a connected, non-blocking stream socket.
  void Serve(UniqueFd connection);
  // What the health service says.
  void SetServing(bool serving);

 private:
  const std::shared_ptr<grpc::Service> handler_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace gradbus::control
