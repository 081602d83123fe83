#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "daemon/cluster/dialer.h"
#include "daemon/cluster/part.h"
#include "daemon/cluster/party.h"

namespace gradbus::cluster {

// A job at a daemon that is its guest. It passes its ranks' joins on to the host, and puts them in
// this daemon's queue once the host says that their group has formed.
class Visit final : public Party {
 public:
  Visit(const Surroundings& around, std::string secret, const NetAddress& host);

  void Add(const JoinRequest& join, RankEndpoint& port, RankEndpoint* earlier, Time now) override;
  void Remove(RankEndpoint& port, const Departure& departure, Time now) override;
  void Abort(RankEndpoint& port, std::string_view reason, Time now) override;
  void Wake(RankEndpoint& port, Time now) override;
  Time Tick(Time now) override;
  bool connected() const override { return welcomed_; }
  bool over(Time now) const override { return now >= LeavingTime(); }
  void Disconnect() override;
  void Ask(const std::shared_ptr<Survey>& survey, Time now) override;

 private:
  struct Seat {
    enum class State : uint8_t { kUnsent, kSent, kRefused, kInstalled };

    JoinRequest join;
    RankEndpoint* port = nullptr;
    uint64_t earlier = 0;
    Time deadline;  // For reaching the host.
    State state = State::kUnsent;
    std::optional<std::string> abort_reason = std::nullopt;
  };

  Time LeavingTime() const;
  Time ReachHost(Time now);
  void SendJoin(uint64_t number, Seat& seat);
  static void Refuse(Seat& seat, ErrorCode code, std::string_view cause);
  void OnLetter(const peer::Letter& letter);
  void OnWelcome(const peer::Welcome& welcome);
  void OnRefusal(const peer::Refusal& refusal);
  void OnFormed(const peer::Formed& formed);
  void OnLoss(const std::string& cause);
  void HangUp(std::string obstacle);

  const Surroundings& around_;
  const std::string secret_;
  const NetAddress host_;
  Dialer dialer_;
  Interface interface_;
  std::shared_ptr<Line> line_;
  bool welcomed_ = false;
  int misunderstandings_ = 0;  // Calls in a row that something took, but no gradbusd answered.
  std::string host_title_;
  Inquiries inquiries_;

  uint64_t last_seat_ = 0;
  std::map<uint64_t, Seat> seats_;
  std::unordered_map<const RankEndpoint*, uint64_t> numbers_;
  std::map<uint64_t, Part> parts_;
  Time last_departure_;
};

}  // namespace gradbus::cluster
