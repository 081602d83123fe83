#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "daemon/cluster/connect_probe.h"
#include "daemon/cluster/rendezvous.h"

namespace gradbus::cluster {

// A job whose ticket another daemon made. The client sends its ranks' joins to that server, and
// puts them in this daemon's queue once the server says that their group has formed.
class RendezvousClient final : public Rendezvous {
 public:
  RendezvousClient(Dependencies dependencies, std::string secret, const NetAddress& server);
  ~RendezvousClient() override { Disconnect(); }

  // These do what a GroupRegistry's do. Add() returns the number that stands for the member, and
  // `earlier` is 0 if there is none.
  uint64_t Add(const JoinRequest& join, GroupMember& member, uint64_t earlier, Time now);
  void Remove(uint64_t id, const Departure& departure, Time now);
  void Abort(uint64_t id, const AbortRequest& request, Time now);

  Time Tick(Time now) override;
  bool idle(Time now) const override { return now >= IdleTime(); }
  void Disconnect() override { HangUp(""); }
  void SendToServer(const peer::PeerMessage& message) override { stream_->Send(message); }

 private:
  struct Join {
    enum class State : uint8_t { kUnsent, kSent, kRefused, kInstalled };

    JoinRequest request;
    GroupMember* member = nullptr;
    uint64_t earlier = 0;
    Time connect_deadline;
    State state = State::kUnsent;
    std::optional<AbortRequest> abort = std::nullopt;
  };

  std::vector<PeerStream*> Streams() const override;
  // The server has to hear from the other clients first.
  Milliseconds QueryTimeout() const override { return 2 * kReportTimeout; }

  Time IdleTime() const;
  Time ConnectToServer(Time now);
  void SendHello();
  void SendJoin(uint64_t id, Join& join);
  static void Refuse(Join& join, ErrorCode code, std::string_view cause);
  void RefuseAll(Join::State state, ErrorCode code, std::string_view cause);
  void OnMessage(const peer::PeerMessage& message);
  void OnFirstMessage(const peer::PeerMessage& message);
  void OnGroupFormed(const peer::GroupFormed& formed);
  void OnLoss(const std::string& cause);
  void HangUp(std::string cause);

  const NetAddress server_;
  ConnectProbe probe_;
  NetworkInterface interface_;
  std::unique_ptr<PeerStream> stream_;
  bool welcomed_ = false;
  int failed_handshakes_ = 0;  // Connections in a row on which no gradbusd answered.
  std::string server_name_;
  std::map<uint64_t, int> server_nodes_;  // By group. It is -1 if the server has none of the ranks.

  uint64_t last_id_ = 0;
  std::map<uint64_t, Join> joins_;
  Time last_departure_;
};

}  // namespace gradbus::cluster
