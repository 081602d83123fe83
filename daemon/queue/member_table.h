#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/join_request.h"
#include "base/ranks.h"
#include "daemon/queue/rank_endpoint.h"
#include "daemon/queue/status.h"

namespace gradbus::queue {

// Lists the ranks of one generation of a group, and decides whom it waits for while it forms.
//
// A group is re-forming if any of its ranks comes back from an earlier generation. More failures
// are likely then, so a rank that leaves or does not fit does not fail a re-forming group.
class MemberTable {
 public:
  // Only the copy in a GroupStatus has `rank`, `waiting` and `queued` filled in.
  struct Entry : RankStatus {
    GroupMember* member = nullptr;     // Null unless the rank is present.
    RankEndpoint* endpoint = nullptr;  // Null unless it is present and on this node.
    Milliseconds timeout{};
    std::optional<RejoinInfo> rejoin = std::nullopt;
  };

  // `previous_generation` is 0 for the first.
  MemberTable(int world_size, uint32_t previous_generation)
      : entries_(world_size), generation_(previous_generation + 1) {}

  int world_size() const { return static_cast<int>(entries_.size()); }
  uint32_t generation() const { return generation_; }
  bool formed() const { return state_ != State::kForming; }
  bool reforming() const { return first_rejoiner_.has_value(); }
  // Whether a rank has gone since the group formed.
  bool incomplete() const { return state_ == State::kIncomplete; }
  const RankSet& present() const { return present_; }
  // The ranks that the next generation need not wait for.
  const RankSet& lost() const { return lost_; }
  RankSet awaited() const;
  // Whether the group may form without the awaited ranks, who are too few to form a second one.
  bool HasQuorum() const { return shrinks_ && present_.count() > awaited().count(); }
  // Whether the absent ranks cannot form a second group at another daemon, behind a cut link.
  bool OutnumbersUnreachable() const;
  // Whether this daemon takes the place of the one at which the earlier generation formed.
  bool at_standby() const { return earlier_ == Origin::kElsewhere; }
  // Returns that of the latest generation from which a present rank has come.
  Lineage parent() const;
  // It is set once the group has formed.
  const Lineage& lineage() const { return lineage_; }
  // Whether that rank of that earlier generation is in this one.
  bool Continues(uint64_t epoch, int rank) const;

  Entry& operator[](int rank) { return entries_[rank]; }
  const Entry& operator[](int rank) const { return entries_[rank]; }
  const std::vector<Entry>& entries() const { return entries_; }
  int RankOf(const GroupMember& member) const;
  // Returns an error such as "rank 2 (pid 7) on node ... `cause`".
  Error Blame(ErrorCode code, int rank, std::string_view cause) const;
  std::string Describe(int rank) const;

  // Returns for how long all of `ranks` have been stopped while they waited, since the last call. A
  // deadline does not count that time, since the ranks that they wait for were suspended with them.
  Clock::duration TakeStoppedTime(const RankSet& ranks, Time since, Time now) const;

  // Throws kMismatch, and changes nothing, if the rank does not fit.
  void Add(const JoinRequest& join, GroupMember& member);
  // Enters a rank without the checks. `member` may be null.
  void Set(const JoinRequest& join, GroupMember* member);
  void Remove(int rank, const Departure& departure);
  // Records that these ranks will not come back, unless they already have.
  void MarkLost(const RankSet& ranks) { lost_ |= ranks & ~present_; }
  // Records that these ranks have missed a deadline.
  void MarkTimedOut(const RankSet& ranks) { lost_ |= ranks; }
  // Takes what this daemon knows of the ranks of the generation that parent() names.
  void Follow(const MemberTable& earlier);
  // Undoes the joins of stale ranks, and forgets what the rejoining ranks have said of the others.
  void Eject(const RankSet& stale);
  // Forms the group here. It drops the absent ranks, and numbers the others from 0 in their order.
  void Form();
  // Forms the group as another daemon has.
  void Install(const Lineage& lineage);

 private:
  enum class State : uint8_t { kForming, kFormed, kIncomplete };
  // Where a generation has formed.
  enum class Origin : uint8_t { kUnknown, kHere, kElsewhere };

  void CheckFit(const JoinRequest& join) const;
  // Returns how many ranks may be alive and go on elsewhere.
  size_t CountUnreachable() const;

  State state_ = State::kForming;
  std::vector<Entry> entries_;
  uint32_t generation_;
  RankSet present_;
  RankSet lost_;
  RankSet newcomers_;                  // They were in no earlier generation.
  std::optional<int> first_rejoiner_;  // Its choice of `shrinks_` holds.
  bool shrinks_ = false;
  Lineage lineage_;
  Origin origin_ = Origin::kUnknown;
  Origin earlier_ = Origin::kUnknown;
  RankSet accounted_;  // They have died or left, or can rejoin only through this daemon.
};

}  // namespace gradbus::queue
