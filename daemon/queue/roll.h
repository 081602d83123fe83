#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/join_request.h"
#include "base/rank_endpoint.h"
#include "base/ranks.h"

namespace gradbus::queue {

// Who is in a group, and while it forms, whom it waits for.
//
// A group re-forms if any of its ranks comes back from an earlier generation. It then outlasts
// whoever leaves or does not fit, since it forms because ranks fail.
class Roll {
 public:
  struct Member {
    RankEndpoint* port = nullptr;  // Null unless it is present. A far rank's only stands in for it.
    int pid = 0;
    uint32_t uid = 0;
    uint64_t client = 0;
    Milliseconds timeout{};
    uint64_t staged_bytes = 0;
    int gpu = kHost;  // The last one that it used.
    std::optional<Departure> departure = std::nullopt;
    bool far = false;                                // It is on another node.
    std::optional<std::string> node = std::nullopt;  // Unless the group is this node's alone.
    Clock::duration lateness{};
    uint64_t nonfinite_gradients = 0;
  };

  // The group follows generation `after`, or 0.
  Roll(int world_size, uint32_t after) : members_(world_size), generation_(after + 1) {}

  int world_size() const { return static_cast<int>(members_.size()); }
  uint32_t generation() const { return generation_; }
  const RankSet& present() const { return present_; }
  Member& operator[](int rank) { return members_[rank]; }
  const Member& operator[](int rank) const { return members_[rank]; }
  int RankOf(const RankEndpoint& port) const;
  // "rank 2 (pid 7)", and its node if there are several.
  std::string Describe(int rank) const;

  // Throws kMismatch, and changes nothing, if the rank does not fit.
  void Add(const JoinRequest& join, RankEndpoint& port);
  // The same without the checks, in a group that has formed elsewhere. Far ranks have no port.
  void Place(const JoinRequest& join, RankEndpoint* port);
  void Remove(int rank, const Departure& departure);

  bool reforming() const { return reformer_.has_value(); }
  // These ranks will not come back.
  void WriteOff(const RankSet& ranks) { lost_ |= ranks & ~present_; }
  // These have missed a deadline, so the next generation need not wait for them.
  void Condemn(const RankSet& ranks) { lost_ |= ranks; }
  const RankSet& lost() const { return lost_; }
  RankSet awaited() const;
  // Whether it may form without those it waits for. They would be too few to form a second group.
  bool HasQuorum() const { return shrinks_ && present_.count() > awaited().count(); }
  // Numbers those present from 0, in their order.
  void CloseRanks();

 private:
  void CheckFit(const JoinRequest& join) const;

  std::vector<Member> members_;
  uint32_t generation_;
  RankSet present_;
  RankSet lost_;
  RankSet newcomers_;            // They were in no earlier generation.
  std::optional<int> reformer_;  // The first rank that came back, which chose `shrinks_`.
  bool shrinks_ = false;
};

}  // namespace gradbus::queue
