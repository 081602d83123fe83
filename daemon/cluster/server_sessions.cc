#include "daemon/cluster/server_sessions.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/printable.h"

namespace gradbus::cluster {

ServerSessions::ServerSessions(const Rendezvous::Dependencies& dependencies, Listener listener)
    : deps_(dependencies),
      listener_(std::move(listener)),
      children_(std::bind_front(&ServerSessions::OnItem, this)) {}

void ServerSessions::Send(std::span<Session* const> sessions, const peer::PeerMessage& message) {
  const auto bytes = std::make_shared<const std::string>(message.SerializeAsString());
  std::vector<uint64_t> routes;
  for (Session* session : sessions) {
    session->sent.Add(bytes);
    routes.push_back(session->route);
  }
  children_.Send(routes, *bytes);
}

void ServerSessions::OnItem(const Children::Item& item) {
  deps_.request_tick();
  if (item.has_attached()) return OnAttached(item.route(), item.attached());
  const auto found = routes_.find(item.route());
  Session* session = found != routes_.end() ? found->second : nullptr;
  if (item.has_detached()) return OnDetached(session, item.detached());
  if (session == nullptr) return;
  try {
    ++session->received;
    listener_.on_message(*session, Parse(item.message()));
  } catch (const Error& error) {
    Refuse(session->route, "cannot read what this gradbusd sends");
    End(*session, error.message());
  }
}

void ServerSessions::OnAttached(uint64_t route, const peer::Hello& hello) {
  // A standby that looks for another server may be sent to one of its own clients.
  if (hello.daemon() == deps_.options.daemon || route == 0) return Refuse(route, "is this one");
  auto found = sessions_.find(hello.daemon());
  if (found != sessions_.end()) {
    Session& earlier = found->second;
    Refuse(earlier.route, "has heard from this daemon by another way");
    routes_.erase(std::exchange(earlier.route, 0));
    if (earlier.id != hello.session() || !earlier.sent.Covers(hello.received()))
      End(earlier, "has restarted, or had lost touch");
  }
  const auto [entry, is_new] = sessions_.try_emplace(hello.daemon());
  Session& session = entry->second;
  if (is_new) {
    session = {RandomNumber(), hello.daemon(),
               DescribeNode(hello.name(), NetAddress::Of(hello.address()).value_or(NetAddress())),
               NetAddress::Parse(hello.peer_port()),
               std::min(deps_.options.timeout, ReadTimeout(hello.timeout_ms()))};
  }
  session.resume_deadline = kNever;
  routes_[session.route = route] = &session;

  peer::PeerMessage message;
  peer::Admission& admission = *message.mutable_admission();
  admission.set_daemon(deps_.options.daemon);
  admission.set_name(deps_.options.node_name);
  admission.set_session(session.id);
  admission.set_received(session.received);
  Write(deps_.standbys.addresses, *admission.mutable_standbys());
  children_.Send({&route, 1}, message.SerializeAsString());
  for (const ResendLog::Message& missed : session.sent.After(is_new ? 0 : hello.received()))
    children_.Send({&route, 1}, *missed);
}

void ServerSessions::OnDetached(Session* lost, const peer::Upward::Detached& detached) {
  std::vector<Session*> unneeded;
  for (const uint64_t route : detached.descendants()) {
    const auto below = routes_.extract(route);
    if (!below || below.mapped() == lost) continue;
    Session& session = *below.mapped();
    session.route = 0;
    session.resume_deadline = deps_.network.Now() + session.timeout;
    next_expiry_ = std::min(next_expiry_, session.resume_deadline);
    if (!listener_.is_needed(session)) unneeded.push_back(&session);
  }
  if (lost != nullptr) End(*lost, Printable(detached.cause()));
  for (Session* session : unneeded) End(*session, "has hung up");
}

void ServerSessions::Refuse(uint64_t route, const std::string& cause) const {
  children_.Send({&route, 1},
                 RefusalMessage(0, {ErrorCode::kDaemonLost, cause}).SerializeAsString());
}

void ServerSessions::End(Session& session, const std::string& cause) {
  routes_.erase(std::exchange(session.route, 0));
  listener_.on_end(session, cause);
  const uint64_t daemon = session.daemon;
  sessions_.erase(daemon);
}

Time ServerSessions::Tick(Time now) {
  if (now >= next_expiry_) {
    next_expiry_ = kNever;
    for (auto next = sessions_.begin(); next != sessions_.end();) {
      Session& session = next++->second;
      if (now >= session.resume_deadline) {
        End(session, "has not been heard of since a daemon in between was lost");
      } else {
        next_expiry_ = std::min(next_expiry_, session.resume_deadline);
      }
    }
  }
  return std::min(next_expiry_, children_.Tick(now));
}

}  // namespace gradbus::cluster
