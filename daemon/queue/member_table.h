#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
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
//
// The daemon at which a group forms has an entry for every rank, and the others only for their own.
// Adding or removing a rank takes no longer in a larger group.
class MemberTable {
 public:
  // Only the copy in a GroupStatus has `waiting` and `queued` filled in.
  struct Entry : RankStatus {
    GroupMember* member = nullptr;     // Null unless the rank is present.
    RankEndpoint* endpoint = nullptr;  // Null unless it is present and on this node.
    Milliseconds timeout{};
    std::optional<RejoinInfo> rejoin = std::nullopt;
  };

  // `previous_generation` is 0 for the first.
  MemberTable(int world_size, uint32_t previous_generation)
      : world_size_(world_size), generation_(previous_generation + 1) {}
  MemberTable(const MemberTable&) = delete;
  MemberTable& operator=(const MemberTable&) = delete;

  int world_size() const { return world_size_; }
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
  // Returns the ranks of that earlier generation that are in this one.
  RankSet Continuing(uint64_t epoch) const;

  // The rank must have an entry.
  Entry& operator[](int rank) { return entries_.at(rank); }
  const Entry& operator[](int rank) const { return entries_.at(rank); }
  const std::map<int, Entry>& entries() const { return entries_; }
  // Returns the entries of this node's ranks, in order.
  const std::vector<Entry*>& local() const { return local_; }
  // It is null unless the group has formed across nodes.
  const std::shared_ptr<const plan::Topology>& topology() const { return topology_; }
  bool IsRemote(int rank) const { return topology_ && topology_->node_of[rank] != topology_->here; }
  int RankOf(const GroupMember& member) const { return ranks_.at(&member); }
  // Returns the ranks of a formed group that are the process of another group's entry.
  RankSet RanksOfProcess(const Entry& process) const;
  // Returns an error such as "rank 2 (pid 7) on node ... `cause`".
  Error Blame(ErrorCode code, int rank, std::string_view cause) const;
  std::string Describe(int rank) const;

  // Returns for how long all of `ranks` have been stopped while they waited, since the last call. A
  // deadline does not count that time, since the ranks that they wait for were suspended with them.
  Clock::duration TakeStoppedTime(const RankSet& ranks, Time since, Time now) const;

  // Throws, and changes nothing, if the rank does not fit.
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
  void SetTopology(std::shared_ptr<const plan::Topology> topology);

 private:
  enum class State : uint8_t { kForming, kFormed, kIncomplete };
  // Where a generation has formed.
  enum class Origin : uint8_t { kUnknown, kHere, kElsewhere };

  using Node = std::optional<uint64_t>;  // Another daemon's number, or nothing for this one.
  using Process = std::tuple<bool, uint64_t, int>;
  // Sorts lineages by their epoch, and then puts the one that has dropped the fewest last.
  using LineageKey = std::pair<uint64_t, uint32_t>;

  static Node NodeOf(bool remote, uint64_t client) { return remote ? Node(client) : std::nullopt; }
  static Process ProcessOf(const Entry& entry);
  static LineageKey KeyOf(const Lineage& lineage) { return {lineage.epoch, ~lineage.dropped}; }

  void CheckFit(const JoinRequest& join) const;
  void CheckRoom(const JoinRequest& join) const;
  // Takes a present rank out of the indices.
  void Unlist(Entry& entry);
  void FinishForming(Origin origin);
  // Returns how many ranks may be alive and go on elsewhere.
  size_t CountUnreachable() const;

  State state_ = State::kForming;
  int world_size_;
  uint32_t generation_;
  std::map<int, Entry> entries_;
  std::vector<Entry*> local_;
  std::shared_ptr<const plan::Topology> topology_;
  std::multimap<Process, int> processes_;
  // These three index the ranks that are present.
  std::unordered_map<const GroupMember*, int> ranks_;
  std::map<Node, int> ranks_per_node_;
  std::map<LineageKey, std::pair<Lineage, int>> parents_;  // With how many come from each.
  RankSet present_;
  RankSet lost_;
  RankSet newcomers_;                  // They were in no earlier generation.
  std::optional<int> first_rejoiner_;  // Its choice of `shrinks_` holds.
  bool shrinks_ = false;
  Lineage lineage_;
  Origin origin_ = Origin::kUnknown;
  Origin earlier_ = Origin::kUnknown;
  RankSet accountable_;  // They have died or left, or can rejoin only through this daemon.
  RankSet accounted_;    // The same of the earlier generation.
};

}  // namespace gradbus::queue
