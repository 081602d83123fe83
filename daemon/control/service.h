#pragma once

#include <memory>
#include <string>

#include "base/net_address.h"
#include "base/tls_files.h"
#include "base/unique_fd.h"
#include "daemon/control/handler.h"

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
  // Borrows `handler`. It listens only if given `tcp`, and throws if it cannot.
  Service(Handler& handler, const Caller& caller, const TcpOptions* tcp = nullptr);
  // Cancels the calls in progress, and waits for them.
  ~Service();

  uint16_t port() const;
  // Takes a connected, non-blocking stream socket.
  void Serve(UniqueFd connection);
  // What the health service says.
  void SetServing(bool serving);

 private:
  class Calls;
  const std::unique_ptr<Calls> calls_;
};

}  // namespace gradbus::control
