// Everything that the cluster needs from the outside world: ports, connections and a clock. Only
// the event loop calls these interfaces.
#pragma once

#include <absl/functional/any_invocable.h>

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "base/net_address.h"
#include "daemon/cluster/peer_stream.h"

namespace gradbus::cluster {

// A port on which other daemons connect. It stays reserved for as long as the object lives, so that
// tickets can name it, but it listens only while a Hold exists.
class PeerListener {
 public:
  class Hold {
   public:
    // Throws if another process listens on the port.
    explicit Hold(std::shared_ptr<PeerListener> listener) : listener_(std::move(listener)) {
      if (listener_->holds_ == 0) listener_->Listen();
      ++listener_->holds_;
    }
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold() {
      if (--listener_->holds_ == 0) listener_->StopListening();
    }

   private:
    const std::shared_ptr<PeerListener> listener_;
  };

  virtual ~PeerListener() = default;

  virtual const NetAddress& address() const = 0;

 private:
  virtual void Listen() = 0;
  virtual void StopListening() = 0;

  int holds_ = 0;
};

class PeerNetwork {
 public:
  // Returns nothing while a connection is being made, and then 0 or an errno value.
  using ConnectAttempt = absl::AnyInvocable<std::optional<int>()>;
  using AcceptHandler = std::function<void(std::unique_ptr<PeerStream>)>;

  virtual ~PeerNetwork() = default;

  virtual Time Now() const = 0;

  // Reserves a port, where 0 is any. Throws if the address is taken or is not this node's.
  virtual std::unique_ptr<PeerListener> Bind(const NetAddress& address) = 0;
  // Sets who gets the streams that arrive on any port.
  virtual void SetAcceptHandler(AcceptHandler handler) = 0;

  // Starts a bare connection, only to learn whether anything listens at `address`.
  virtual ConnectAttempt TryConnect(const NetAddress& address) = 0;
  virtual std::unique_ptr<PeerStream> OpenStream(const NetAddress& address) = 0;
};

}  // namespace gradbus::cluster
