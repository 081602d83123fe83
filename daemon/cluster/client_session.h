#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "daemon/cluster/children.h"
#include "daemon/cluster/resend_log.h"
#include "daemon/cluster/server_finder.h"

namespace gradbus::cluster {

// A client's session with its job's server, and its place in the job's tree. It relays the sessions
// of the daemons below it.
//
// A session outlives the loss of a relay above it. The client finds another parent, and both sides
// then send again what the other has missed. Only the event loop calls it.
class ClientSession {
 public:
  // None of these is called from within Send() or End().
  struct Listener {
    std::function<void()> on_begin;
    // If it throws, the session ends.
    std::function<void(const peer::PeerMessage&)> on_message;
    // Says that the way to the server is broken at a relay.
    std::function<void(const peer::AncestorLost&)> on_relay_lost;
    // Says that the session has ended, and names the server.
    std::function<void(const peer::AncestorLost&)> on_end;
    std::function<void(const Error&)> on_refused;  // See ServerFinder.
  };

  // Borrows `dependencies` and `secret`.
  ClientSession(const Rendezvous::Dependencies& dependencies, const std::string& secret,
                const NetAddress& server, Listener listener);

  const ServerFinder& finder() const { return finder_; }
  bool active() const { return session_.has_value(); }
  // Returns null unless other daemons may attach below this one.
  Children* children() { return admitted_ ? &children_ : nullptr; }

  // The message is dropped unless the session is active.
  void Send(const peer::PeerMessage& message);
  // Looks for a server if one is `wanted`. Returns when to call it next.
  Time Tick(Time now, bool wanted);
  // Hangs up, and tells the listener nothing.
  void End();

 private:
  // This many joins, reports and other messages may be on their way when a relay is lost.
  static constexpr size_t kMaxResends = 1024;

  struct Session {
    uint64_t id = 0;
    NetAddress server_address;
    uint64_t server_daemon = 0;
    std::string server_name;
    uint64_t received = 0;
    ResendLog sent{kMaxResends};
    Time resume_deadline = kNever;
  };

  void OnFound(ServerFinder::Parent parent);
  void OnParentMessage(const peer::PeerMessage& message);
  void OnDownward(const peer::Downward& downward);
  void OnAdmission(const peer::Admission& admission);
  // Says that the parent has hung up or is silent, or must be given up.
  void OnParentLost(const std::string& cause);
  void OnAncestorLost(const peer::AncestorLost& lost);
  void Detach(const peer::AncestorLost& lost);
  void Lose(const std::string& cause);
  void SendUp(const Children::Item& item);
  void SendOwn(const std::string& message);
  void Flush();

  const Rendezvous::Dependencies& deps_;
  const Listener listener_;
  ServerFinder finder_;
  Children children_;
  ServerFinder::Parent parent_;  // Its stream is null while there is none.
  bool admitted_ = false;        // The server has answered through that parent.
  std::optional<Session> session_;
  std::optional<PeerListener::Hold> listening_;
  // What goes up in one message at the next Tick(), so that the server gets few.
  peer::PeerMessage batch_;
  size_t batch_bytes_ = 0;
};

}  // namespace gradbus::cluster
