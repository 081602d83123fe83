#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/cluster/client_session.h"
#include "daemon/cluster/rendezvous.h"

namespace gradbus::cluster {

// A job whose ticket another daemon made. The client sends its ranks' joins to that server, and
// puts them in this daemon's queue once the server says that their group has formed. Without the
// server, it turns to whichever standby answers first.
class RendezvousClient final : public Rendezvous {
 public:
  RendezvousClient(Dependencies dependencies, std::string secret, const NetAddress& server);
  ~RendezvousClient() override { Disconnect(); }

  // These do what a GroupRegistry's do. Add() returns the number that stands for the member, and
  // `earlier` is 0 if there is none.
  uint64_t Add(const JoinRequest& join, GroupMember& member, uint64_t earlier, Time now);
  void Remove(uint64_t id, const Departure& departure, Time now);
  void Abort(uint64_t id, const AbortRequest& request, Time now);

  const NetAddress& ticket_address() const { return session_.finder().ticket_address(); }
  // Whether joins wait, and it has no server.
  bool stranded() const;
  // Forgets all members, and returns the joins that wait for a server.
  std::vector<PendingJoin> TakeJoins();
  // Says whether to look for a server, and to keep one, although no join needs it.
  void Search(bool searches);

  Time Tick(Time now) override;
  bool connected() const override { return session_.active(); }
  bool idle(Time now) const override { return now >= IdleTime(); }
  void Disconnect() override;
  Children* children() override { return session_.children(); }
  void Query(const peer::Query& query, ReportCollector::Callback done) override;
  void SendToServer(const peer::PeerMessage& message) override { session_.Send(message); }

 private:
  struct Join {
    enum class State : uint8_t { kUnsent, kSent, kRefused, kInstalled };

    PendingJoin pending;
    uint64_t earlier = 0;
    Time connect_deadline;
    State state = State::kUnsent;
    std::optional<AbortRequest> abort = std::nullopt;
  };

  Time IdleTime() const;
  // Refuses the joins that have waited too long for a server, and returns the next deadline.
  Time ExpireJoins(Time now);
  void SendJoin(uint64_t id, Join& join);
  static void Refuse(Join& join, ErrorCode code, std::string_view cause);
  static void RefuseAborted(Join& join, const AbortRequest& request);
  void RefuseAll(Join::State state, ErrorCode code, std::string_view cause);
  void OnSessionBegun();
  void OnMessage(const peer::PeerMessage& message);
  void OnGroupFormed(const peer::GroupFormed& formed);
  // Fails the groups that have ranks at that daemon, or all.
  void FailGroups(const peer::AncestorLost& lost, bool all);
  void OnSessionEnded(const peer::AncestorLost& server);

  ClientSession session_;
  bool searches_ = false;
  uint64_t last_id_ = 0;
  std::map<uint64_t, Join> joins_;
  Time last_departure_;
};

}  // namespace gradbus::cluster
