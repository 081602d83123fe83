#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "daemon/queue/member_table.h"
#include "daemon/queue/messages/matcher.h"
#include "daemon/queue/messages/packet.h"
#include "daemon/queue/messages/route.h"

namespace gradbus::queue {

// Runs the sends and receives of one group on this node. It takes them from the ranks' mailboxes,
// matches them, gives each match to the route between its ranks, and keeps their deadlines.
//
// It knows nothing of the group's collectives, and goes on after a rank has left for as long as no
// message needs that rank. It tells only its contacts of departures and failures, and makes a
// contact of every node that one of its messages needs.
class Router {
 public:
  // The router borrows what these refer to. The group has formed.
  struct Dependencies {
    MemberTable& members;
    Route::Dependencies routes;
    std::function<void(const OpRecord&)> on_success;
  };

  explicit Router(Dependencies dependencies);
  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;
  ~Router();

  // Does what can be done without blocking, and returns whether there was anything. If this or
  // Remove() throws, the messages have failed and the router must be destroyed.
  bool Advance(Time now);
  // Forgets a rank of this node. `cause` is the error of the messages that need it.
  void Remove(int rank, const Error& cause);
  // Says that the group is closing, so a node that hangs up has no ranks left.
  void ExpectDepartures() { closing_ = true; }
  // Tells the other nodes' routers that the group has failed here.
  void ReportFailure(const Error& cause) const;
  // Returns what another node's router has reported.
  const std::optional<Error>& remote_failure() const { return remote_failure_; }

  size_t open_messages() const { return open_.size(); }
  bool waits_for_gpu() const;
  // Returns a time no later than the earliest deadline.
  Time deadline() const { return next_deadline_; }
  // Returns the messages that have been waited for longest.
  std::vector<AwaitedMessage> Awaited() const;

 private:
  // The rank, whether it sends, the peer and the tag. Messages that share these keep their order.
  using Sequence = std::tuple<int, bool, int, int32_t>;

  static uint64_t KeyOf(int rank, uint64_t number) { return (number * kMaxWorldSize) + rank; }
  engine::MessageLink* link() const { return deps_.routes.link; }
  // Returns the node of a rank that is on another, or -1.
  int RemoteNodeOf(int rank) const;

  bool ReadPosts(int rank, MessageEndpoint& mailbox, Time now);
  void Open(int rank, MessageEndpoint& mailbox, const PostedMessage& posted, Time now);
  bool AdmitArrivals(Time now);
  void Admit(Message& message, Time now);
  void Announce(Message& send) const;
  void Start(const Route::Match& match);
  Route& RouteOf(int sender, int receiver);
  bool AdvanceRoutes(Time now);
  void Complete(const Route::Match& match, Time now);

  bool ReadPackets(Time now);
  // Tells the contacts that are new since the last call which ranks have left this node.
  void GreetContacts();
  void CheckContacts(Time now);
  void SendDeparture(int node, int rank, const Error& cause) const;
  void OnPacket(int node, std::string bytes, Time now);
  void OnAnnouncement(int node, const Packet& packet, std::string_view body, Time now);
  void OnProgress(int node, const Packet& packet, std::string bytes, Time now);

  void Forget(int rank, const Error& cause);
  // Throws if the message needs a rank that has gone.
  void CheckPeer(const Message& message) const;
  void CheckDeadlines(Time now);
  // Returns when the routes that the message may be on last moved anything.
  Time LastProgressOf(const Message& message) const;
  Error TimeoutOf(const Message& message) const;

  const Dependencies deps_;
  std::unordered_map<uint64_t, Message> open_;  // By KeyOf().
  std::map<Sequence, std::deque<Message*>> arriving_;
  Matcher matcher_;
  std::map<std::pair<int, int>, Route> routes_;  // By sender and receiver.
  std::deque<Route*> busy_routes_;               // Those with matches. They take turns.
  std::map<int, Error> departed_;                // By rank.
  std::optional<Error> remote_failure_;
  Time next_deadline_ = kNever;
  uint64_t completed_ = 0;
  size_t greeted_ = 0;  // The number of contacts that hear of departures.
  std::set<int> lost_nodes_;
  bool closing_ = false;
};

}  // namespace gradbus::queue
