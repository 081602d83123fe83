#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>

#include "daemon/cluster/children.h"
#include "daemon/cluster/rendezvous.h"
#include "daemon/cluster/resend_log.h"

namespace gradbus::cluster {

// The server's ends of its clients' sessions. A session ends when the client's own parent loses it.
// If a relay above it is lost instead, it has the peer timeout to attach again. Only the event loop
// calls it.
class ServerSessions {
 public:
  // The messages to a client are few, but one that describes a group is large.
  static constexpr size_t kMaxResends = 64;

  struct Session {
    uint64_t id = 0;
    uint64_t daemon = 0;
    std::string name;
    std::optional<NetAddress> peer_port;
    Milliseconds timeout{};
    uint64_t route = 0;  // 0 while it is detached.
    Time resume_deadline = kNever;
    uint64_t received = 0;
    ResendLog sent{kMaxResends};
  };
  // None of these is called from within Send() or Disconnect().
  struct Listener {
    // If it throws, the session ends.
    std::function<void(Session&, const peer::PeerMessage&)> on_message;
    // Is called just before the session is destroyed. `cause` is the text of a stream's loss.
    std::function<void(Session&, const std::string& cause)> on_end;
    // Returns whether a detached session is worth waiting for.
    std::function<bool(const Session&)> is_needed;
  };

  // Borrows `dependencies`.
  ServerSessions(const Rendezvous::Dependencies& dependencies, Listener listener);

  Children& children() { return children_; }
  // Returns all sessions, by their daemons.
  std::map<uint64_t, Session>& all() { return sessions_; }
  bool empty() const { return sessions_.empty(); }

  void Send(std::span<Session* const> sessions, const peer::PeerMessage& message);
  void Send(Session& session, const peer::PeerMessage& message) {
    Send(std::array{&session}, message);
  }
  // Returns when to call it next.
  Time Tick(Time now);
  // Hangs up on all. The sessions stay, but nothing reaches them.
  void Disconnect() { children_.Clear(); }

 private:
  void OnItem(const Children::Item& item);
  void OnAttached(uint64_t route, const peer::Hello& hello);
  // `lost` is null if that session has already ended, or has come back by another way.
  void OnDetached(Session* lost, const peer::Upward::Detached& detached);
  // Tells the daemon with that route that its session is over.
  void Refuse(uint64_t route, const std::string& cause) const;
  void End(Session& session, const std::string& cause);

  const Rendezvous::Dependencies& deps_;
  const Listener listener_;
  Children children_;
  std::map<uint64_t, Session> sessions_;
  std::unordered_map<uint64_t, Session*> routes_;
  Time next_expiry_ = kNever;  // No later than the earliest resume_deadline.
};

}  // namespace gradbus::cluster
