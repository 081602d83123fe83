#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/cluster/door.h"
#include "daemon/cluster/part.h"
#include "daemon/cluster/party.h"
#include "daemon/cluster/stand_in.h"

namespace gradbus::cluster {

// A job at the daemon that made its ticket. Its groups form in this daemon's queue, where stand-ins
// hold the places of the guests' ranks. Afterwards the host only passes on cards and failures.
//
// There is one such place for each job, so a cut link can never make two groups of one.
class Host final : public Party, public std::enable_shared_from_this<Host> {
 public:
  // `find_door` may throw.
  Host(const Surroundings& around, std::string secret, uint32_t user,
       std::function<std::shared_ptr<Door>()> find_door);
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() override;

  // While this lives, so does the host.
  std::shared_ptr<void> Lease() const { return lease_; }
  // Takes a line whose hello has shown the secret.
  void Welcome(std::unique_ptr<Line> line, const peer::Hello& hello);
  std::shared_ptr<queue::Tie> Convene(const queue::Roll& roll);

  void Add(const JoinRequest& join, RankEndpoint& port, RankEndpoint* earlier, Time now) override;
  void Remove(RankEndpoint& port, const Departure& departure, Time now) override;
  void Abort(RankEndpoint& port, std::string_view reason, Time now) override;
  void Wake(RankEndpoint& port, Time now) override;
  Time Tick(Time now) override;
  bool connected() const override { return !guests_.empty(); }
  bool over(Time /*now*/) const override {
    return own_ranks_ == 0 && guests_.empty() && lease_.use_count() == 1;
  }
  void Disconnect() override;
  void Ask(const std::shared_ptr<Survey>& survey, Time now) override;

 private:
  struct Guest {
    std::shared_ptr<Line> line;
    uint64_t daemon = 0;
    NetAddress address;
    std::string title;
    std::map<uint64_t, StandIn> seats;
    Inquiries inquiries;
  };
  // A group that has formed with guests' ranks.
  struct Gathering {
    struct Node {
      Guest* guest = nullptr;  // Null for this node, and for one that is lost.
      std::string card;
      bool ended = false;
    };

    std::vector<Node> nodes;
    std::unique_ptr<Part> part;
    uint64_t completed = UINT64_MAX;  // The least that a node has ended with.
  };
  using Gatherings = std::map<uint64_t, Gathering>;

  Time TendDoor(Time now);
  void OnLetter(Guest& guest, const peer::Letter& letter);
  void OnJoin(Guest& guest, const peer::Join& join);
  void Unseat(Guest& guest, uint64_t seat, const Departure& departure);
  // `guest` is null for this node's own.
  void OnGroupLetter(const Guest* guest, const peer::Letter& letter);
  static void OnCard(Gatherings::iterator group, int node, const std::string& card);
  void OnEnded(Gatherings::iterator group, int node, const queue::Ending& ending);
  static void Broadcast(const Gathering& gathering, const peer::Letter& letter);
  void Lose(Guest& guest, const std::string& cause);

  const Surroundings& around_;
  const std::string secret_;
  const uint32_t user_;
  const std::shared_ptr<void> lease_ = std::make_shared<bool>();

  const std::function<std::shared_ptr<Door>()> find_door_;
  std::shared_ptr<Door> door_;
  std::shared_ptr<void> hold_;
  Milliseconds grace_{};  // How long a group forms before the door opens for it.
  bool warned_ = false;

  size_t own_ranks_ = 0;
  std::list<Guest> guests_;
  std::map<const RankEndpoint*, std::pair<Guest*, uint64_t>> seats_;
  uint64_t last_group_ = 0;
  Gatherings gatherings_;
};

}  // namespace gradbus::cluster
