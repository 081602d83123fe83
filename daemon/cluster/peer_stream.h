#pragma once

#include <functional>
#include <string>

#include "base/clock.h"

namespace gradbus::peer::v1 {
class Hello;
class PeerMessage;
}  // namespace gradbus::peer::v1

namespace gradbus::cluster {

namespace peer = gradbus::peer::v1;

// One end of an ordered stream of messages between two daemons. It sends heartbeats, and counts as
// lost when the other end falls silent. Destroying it hangs up. Only the event loop calls it.
class PeerStream {
 public:
  // These are called on the event loop, but never from within a call to the stream. They may
  // destroy it. Nothing follows `on_loss`, whose text continues "the daemon there ...".
  struct Listener {
    std::function<void(const peer::PeerMessage&)> on_message;
    std::function<void(const std::string&)> on_loss;
  };

  PeerStream(Milliseconds timeout, Time now) : timeout_(timeout), last_heartbeat_(now) {}
  PeerStream(const PeerStream&) = delete;
  PeerStream& operator=(const PeerStream&) = delete;
  virtual ~PeerStream() = default;

  virtual void Listen(Listener listener) = 0;
  virtual void Send(const peer::PeerMessage& message) = 0;

  Milliseconds timeout() const { return timeout_; }
  void set_timeout(Milliseconds timeout) { timeout_ = timeout; }
  // Sends a heartbeat or reports silence if either is due. Returns when to call it next.
  Time Tick(Time now);

 private:
  virtual Time last_heard() const = 0;
  // Has the event loop call `on_loss` soon.
  virtual void PostLoss(std::string cause) = 0;

  Milliseconds timeout_;
  Time last_heartbeat_;
};

}  // namespace gradbus::cluster
