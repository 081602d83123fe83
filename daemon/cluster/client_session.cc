#include "daemon/cluster/client_session.h"

#include <algorithm>
#include <utility>

#include "base/printable.h"

namespace gradbus::cluster {
namespace {

constexpr size_t kMaxBatchBytes = size_t{1} << 20;

peer::AncestorLost LossOf(uint64_t daemon, std::string_view name, std::string_view cause) {
  peer::AncestorLost lost;
  lost.set_daemon(daemon);
  lost.set_name(Printable(name));
  lost.set_cause(Printable(cause));
  return lost;
}

}  // namespace

ClientSession::ClientSession(const Rendezvous::Dependencies& dependencies,
                             const std::string& secret, const NetAddress& server, Listener listener)
    : deps_(dependencies),
      listener_(std::move(listener)),
      finder_(dependencies, secret, server,
              {std::bind_front(&ClientSession::OnFound, this), listener_.on_refused}),
      children_(std::bind_front(&ClientSession::SendUp, this)) {}

void ClientSession::Send(const peer::PeerMessage& message) {
  if (!session_) return;
  const auto bytes = std::make_shared<const std::string>(message.SerializeAsString());
  session_->sent.Add(bytes);
  if (admitted_) SendOwn(*bytes);
}

void ClientSession::SendOwn(const std::string& message) {
  Children::Item item;
  item.set_route(parent_.route);
  item.set_message(message);
  SendUp(item);
}

void ClientSession::SendUp(const Children::Item& item) {
  deps_.request_tick();
  *batch_.mutable_upward()->add_items() = item;
  batch_bytes_ += item.ByteSizeLong();
  if (batch_bytes_ >= kMaxBatchBytes) Flush();
}

void ClientSession::Flush() {
  if (std::exchange(batch_bytes_, 0) != 0 && parent_.stream) parent_.stream->Send(batch_);
  batch_.Clear();
}

Time ClientSession::Tick(Time now, bool wanted) {
  Flush();
  if (session_ && now >= session_->resume_deadline)
    Lose(fmt::format("cannot be reached since a daemon in between was lost ({})",
                     finder_.last_error()));
  Time next = std::min(children_.Tick(now), session_ ? session_->resume_deadline : kNever);
  if (parent_.stream) return std::min(next, parent_.stream->Tick(now));
  std::optional<ServerFinder::Resumption> resumption;
  if (session_) resumption = {session_->server_address, session_->id, session_->received};
  return std::min(next, finder_.Tick(now, wanted, resumption));
}

void ClientSession::OnFound(ServerFinder::Parent parent) {
  parent_ = std::move(parent);
  parent_.stream->Listen({std::bind_front(&ClientSession::OnParentMessage, this),
                          std::bind_front(&ClientSession::OnParentLost, this)});
}

void ClientSession::OnParentMessage(const peer::PeerMessage& message) try {
  deps_.request_tick();
  if (message.has_ancestor_lost()) {
    const peer::AncestorLost& lost = message.ancestor_lost();
    return OnAncestorLost(LossOf(lost.daemon(), lost.name(), lost.cause()));
  }
  Expect(message.has_downward());
  OnDownward(message.downward());
} catch (const Error& error) {
  Lose(error.message());
}

void ClientSession::OnDownward(const peer::Downward& downward) {
  children_.Forward(downward);
  const bool named = std::ranges::count(downward.routes(), parent_.route) != 0;
  if (!named && (!downward.routes().empty() || !admitted_)) return;
  const peer::PeerMessage message = Parse(downward.message());
  if (message.has_admission()) return OnAdmission(message.admission());
  if (message.has_refusal() && message.refusal().member() == 0)
    throw Read(message.refusal().failure());
  if (!admitted_ || !session_) return Expect(false);
  ++session_->received;
  listener_.on_message(message);
}

void ClientSession::OnAdmission(const peer::Admission& admission) {
  Expect(!admitted_);
  deps_.standbys.Add(Read(admission.standbys()));
  if (session_ && session_->id == admission.session()) {
    if (!session_->sent.Covers(admission.received()))
      Throw(ErrorCode::kDaemonLost, "has missed too much since a daemon in between was lost");
    admitted_ = true;
    session_->resume_deadline = kNever;
    for (const ResendLog::Message& missed : session_->sent.After(admission.received()))
      SendOwn(*missed);
    return;
  }
  if (const std::optional<Session> earlier = std::exchange(session_, std::nullopt))
    listener_.on_end(LossOf(earlier->server_daemon, earlier->server_name, "has lost touch"));
  if (!listening_) listening_.emplace(deps_.standbys.own);
  admitted_ = true;
  session_ = {admission.session(), parent_.server, admission.daemon(),
              DescribeNode(admission.name(), parent_.server)};
  deps_.standbys.server_lost = parent_.server != finder_.ticket_address();
  listener_.on_begin();
}

void ClientSession::OnParentLost(const std::string& cause) {
  deps_.request_tick();
  OnAncestorLost(LossOf(parent_.daemon, parent_.name, cause));
}

void ClientSession::OnAncestorLost(const peer::AncestorLost& lost) {
  const bool was_admitted = admitted_;
  Detach(lost);
  if (!session_ || lost.daemon() == session_->server_daemon) return Lose(lost.cause());
  if (!was_admitted) return;
  session_->resume_deadline = deps_.network.Now() + deps_.options.timeout;
  listener_.on_relay_lost(lost);
}

void ClientSession::Detach(const peer::AncestorLost& lost) {
  peer::PeerMessage message;
  *message.mutable_ancestor_lost() = lost;
  children_.Dismiss(message);
  parent_ = {};
  admitted_ = false;
  Flush();
}

void ClientSession::Lose(const std::string& cause) {
  deps_.request_tick();
  // If the way to the server is whole, those below take this daemon for the one that is lost.
  Detach(LossOf(deps_.options.daemon, fmt::format("{:?}", deps_.options.node_name),
                "has lost its session with the job's server"));
  finder_.BackOff(cause);
  listening_.reset();
  const std::optional<Session> ended = std::exchange(session_, std::nullopt);
  if (!ended) return;
  deps_.standbys.server_lost = true;
  listener_.on_end(LossOf(ended->server_daemon, ended->server_name, cause));
}

void ClientSession::End() {
  children_.Clear();
  parent_ = {};
  admitted_ = false;
  Flush();
  session_.reset();
  listening_.reset();
  finder_.Stop();
}

}  // namespace gradbus::cluster
