#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>

#include "daemon/cluster/peer_codec.h"

namespace gradbus::cluster {

// The streams to the daemons that are directly below this one in a job's tree. It learns which
// routes lie behind each from what comes up, and sends messages down by those. Only the event loop
// calls it.
class Children {
 public:
  using Item = peer::Upward::Item;

  // With this many, three levels hold the largest group.
  static constexpr size_t kFanOut = 16;

  // `on_item` gets what is bound for the server, and must not remove children.
  explicit Children(std::function<void(const Item&)> on_item) : on_item_(std::move(on_item)) {}

  // Returns the peer port of the child that should take a newcomer, or nothing if there is room.
  std::string ChooseRedirect();
  // Takes a stream whose other end has been welcomed.
  void Add(std::unique_ptr<PeerStream> stream, const peer::Hello& hello);
  // Sends a session's message to the daemons with these routes. It ignores those that it lacks.
  void Send(std::span<const uint64_t> routes, const std::string& message) const;
  // Passes on what has come from above.
  void Forward(const peer::Downward& downward) const;
  // Sends each child a last message, at which it hangs up.
  void Dismiss(const peer::PeerMessage& message);
  // Hangs up on all.
  void Clear();
  // As PeerStream::Tick().
  Time Tick(Time now);

 private:
  struct Child {
    std::unique_ptr<PeerStream> stream;
    uint64_t route = 0;
    std::string peer_port;
    size_t routes = 0;  // How many lie behind it, with its own.
  };
  using List = std::list<Child>;

  void OnMessage(List::iterator child, const peer::PeerMessage& message);
  // Updates the routes, and returns whether the item comes from one of the child's.
  bool NoteRoutes(Child& child, const Item& item);
  void OnLoss(List::iterator child, const std::string& cause);

  const std::function<void(const Item&)> on_item_;
  List children_;
  List dismissed_;
  std::unordered_map<uint64_t, Child*> routes_;
  size_t redirects_ = 0;
};

}  // namespace gradbus::cluster
