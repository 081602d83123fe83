// The peer service's streams, as the event loop sees them. Only line.cc knows of gRPC's threads.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/clock.h"
#include "base/unique_fd.h"
#include "daemon/cluster/options.h"
#include "daemon/mailbox.h"
#include "proto/peer.pb.h"

namespace gradbus::cluster {

namespace peer = gradbus::peer::v1;

class Stream;

// One end of a stream, with its heartbeats. Destroying it hangs up.
class Line {
 public:
  // These run on the event loop, and may destroy the line. Nothing follows `on_loss`, whose text
  // continues "the daemon there ...".
  struct Listener {
    std::function<void(const peer::Letter&)> on_letter;
    std::function<void(const std::string&)> on_loss;
  };

  Line(std::shared_ptr<Stream> stream, Milliseconds timeout);
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  ~Line();

  void Listen(Listener listener);
  void Send(const peer::Letter& letter);

  Milliseconds timeout() const { return timeout_; }
  void set_timeout(Milliseconds timeout) { timeout_ = timeout; }
  // Sends a heartbeat or reports silence if either is due, and returns when to call it next.
  Time Tick(Time now);

 private:
  const std::shared_ptr<Stream> stream_;
  Milliseconds timeout_;
  Time last_beat_ = Clock::now();
};

// Makes lines. It starts gRPC's server on first use, and listens nowhere itself.
class Exchange {
 public:
  // Borrows the first two. `on_call` runs on the event loop. Throws if the TLS files are unusable.
  Exchange(const Options& options, Mailbox& mailbox,
           std::function<void(std::unique_ptr<Line>)> on_call);
  // The lines must be gone. It waits for gRPC to let go of them.
  ~Exchange();

  // Takes a connected, non-blocking TCP socket.
  void Answer(UniqueFd connection);
  std::unique_ptr<Line> Dial(const NetAddress& address);

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

}  // namespace gradbus::cluster
