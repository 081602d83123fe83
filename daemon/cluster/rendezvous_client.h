#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/cluster/connect_probe.h"
#include "daemon/cluster/handshake.h"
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

  const NetAddress& ticket_address() const { return candidates_.front().address; }
  // Whether joins wait, and it has no server.
  bool stranded() const;
  // Forgets all members, and returns the joins that wait for a server.
  std::vector<PendingJoin> TakeJoins();
  // Says whether to look for a server, and to keep one, although no join needs it.
  void Search(bool searches);

  Time Tick(Time now) override;
  bool idle(Time now) const override { return now >= IdleTime(); }
  void Disconnect() override { HangUp(); }
  void SendToServer(const peer::PeerMessage& message) override { stream_->Send(message); }

 private:
  struct Join {
    enum class State : uint8_t { kUnsent, kSent, kRefused, kInstalled };

    PendingJoin pending;
    uint64_t earlier = 0;
    Time connect_deadline;
    State state = State::kUnsent;
    std::optional<AbortRequest> abort = std::nullopt;
  };

  // A daemon that may be the job's server.
  struct Candidate {
    Candidate(PeerNetwork& network, const NetAddress& at) : address(at), probe(network, at) {}

    const NetAddress address;
    ConnectProbe probe;
    NetworkInterface interface;
    Handshake handshake;
    std::unique_ptr<PeerStream> stream;  // It has been sent a Hello.
    int failed_handshakes = 0;           // Connections in a row on which no gradbusd answered.
  };

  std::vector<PeerStream*> Streams() const override;
  // The server has to hear from the other clients first.
  Milliseconds QueryTimeout() const override { return 2 * kReportTimeout; }

  Time IdleTime() const;
  Time ConnectToServer(Time now);
  void UpdateCandidates();
  void SendHello(Candidate& candidate);
  void SendJoin(uint64_t id, Join& join);
  static void Refuse(Join& join, ErrorCode code, std::string_view cause);
  static void RefuseAborted(Join& join, const AbortRequest& request);
  void RefuseAll(Join::State state, ErrorCode code, std::string_view cause);
  void OnMessage(const peer::PeerMessage& message);
  void OnChallenge(Candidate& candidate, const peer::Challenge& challenge);
  void OnAnswer(Candidate& candidate, const peer::PeerMessage& message);
  void OnNoAnswer(Candidate& candidate, const std::string& cause);
  void Drop(Candidate& candidate, std::string cause);
  void OnGroupFormed(const peer::GroupFormed& formed);
  void OnLoss(const std::string& cause);
  void HangUp();

  std::list<Candidate> candidates_;  // The first is the one that the ticket names.
  bool searches_ = false;
  std::unique_ptr<PeerStream> stream_;  // It is set once a server has welcomed this daemon.
  NetworkInterface interface_;
  std::string server_name_;
  std::map<uint64_t, int> server_nodes_;  // By group. It is -1 if the server has none of the ranks.

  uint64_t last_id_ = 0;
  std::map<uint64_t, Join> joins_;
  Time last_departure_;
};

}  // namespace gradbus::cluster
