#include "daemon/cluster/children.h"

#include <algorithm>
#include <utility>

namespace gradbus::cluster {

// Taking the children in turn keeps the tree balanced, without anybody knowing its shape.
std::string Children::ChooseRedirect() {
  if (children_.size() < kFanOut) return "";
  return std::next(children_.begin(), static_cast<int>(redirects_++ % kFanOut))->peer_port;
}

void Children::Add(std::unique_ptr<PeerStream> stream, const peer::Hello& hello) {
  const auto child =
      children_.insert(children_.end(), {std::move(stream), hello.route(), hello.peer_port()});
  child->stream->Listen({std::bind_front(&Children::OnMessage, this, child),
                         std::bind_front(&Children::OnLoss, this, child)});
  Item item;
  item.set_route(hello.route());
  *item.mutable_attached() = hello;
  if (NoteRoutes(*child, item)) on_item_(item);
}

void Children::OnMessage(List::iterator child, const peer::PeerMessage& message) {
  if (!message.has_upward()) return OnLoss(child, "sent what this gradbusd cannot read");
  for (const Item& item : message.upward().items()) {
    if (NoteRoutes(*child, item)) on_item_(item);
  }
}

bool Children::NoteRoutes(Child& child, const Item& item) {
  if (item.has_attached()) {
    const bool added = routes_.try_emplace(item.route(), &child).second;
    child.routes += added ? 1 : 0;
    return added;
  }
  const auto found = routes_.find(item.route());
  if (found == routes_.end() || found->second != &child) return false;
  if (!item.has_detached()) return true;
  routes_.erase(found);
  --child.routes;
  for (const uint64_t route : item.detached().descendants()) {
    if (const auto below = routes_.extract(route)) --below.mapped()->routes;
  }
  return true;
}

void Children::OnLoss(List::iterator child, const std::string& cause) {
  Item item;
  item.set_route(child->route);
  item.mutable_detached()->set_cause(cause);
  std::erase_if(routes_, [&](const auto& entry) {
    const auto [route, through] = entry;
    if (through != &*child) return false;
    if (route != child->route) item.mutable_detached()->add_descendants(route);
    return true;
  });
  children_.erase(child);
  on_item_(item);
}

void Children::Send(std::span<const uint64_t> routes, const std::string& message) const {
  std::unordered_map<const Child*, peer::PeerMessage> envelopes;
  for (const uint64_t route : routes) {
    if (const auto found = routes_.find(route); found != routes_.end())
      envelopes[found->second].mutable_downward()->add_routes(route);
  }
  for (const Child& child : children_) {
    const auto envelope = envelopes.extract(&child);
    if (!envelope) continue;
    peer::Downward& downward = *envelope.mapped().mutable_downward();
    // A single route stays, since its daemon may not have been admitted yet.
    if (child.routes > 1 && std::cmp_equal(downward.routes_size(), child.routes))
      downward.clear_routes();
    downward.set_message(message);
    child.stream->Send(envelope.mapped());
  }
}

void Children::Forward(const peer::Downward& downward) const {
  if (!downward.routes().empty()) return Send(downward.routes(), downward.message());
  peer::PeerMessage envelope;
  *envelope.mutable_downward() = downward;
  for (const Child& child : children_) child.stream->Send(envelope);
}

// Hanging up from this end could discard the message.
void Children::Dismiss(const peer::PeerMessage& message) {
  routes_.clear();
  for (auto child = children_.begin(); child != children_.end(); ++child) {
    child->stream->Send(message);
    child->stream->Listen(
        {nullptr, [this, child](const std::string&) { dismissed_.erase(child); }});
  }
  dismissed_.splice(dismissed_.end(), children_);
}

void Children::Clear() {
  routes_.clear();
  children_.clear();
  dismissed_.clear();
}

Time Children::Tick(Time now) {
  Time next = kNever;
  for (const List* list : {&children_, &dismissed_}) {
    for (const Child& child : *list) next = std::min(next, child.stream->Tick(now));
  }
  return next;
}

}  // namespace gradbus::cluster
