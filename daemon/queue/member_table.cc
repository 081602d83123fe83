#include "daemon/queue/member_table.h"

#include <algorithm>
#include <ranges>

namespace gradbus::queue {

MemberTable::Process MemberTable::ProcessOf(const Entry& entry) {
  return {entry.remote, entry.client, entry.remote ? entry.pid : 0};
}

RankSet MemberTable::RanksOfProcess(const Entry& process) const {
  RankSet ranks;
  if (process.remote && process.pid == 0) return ranks;
  const auto [first, end] = processes_.equal_range(ProcessOf(process));
  for (const auto& [key, rank] : std::ranges::subrange(first, end)) ranks.set(rank);
  return ranks;
}

std::string MemberTable::Describe(int rank) const {
  const RankStatus status =
      IsRemote(rank) ? RankStatus::OnOtherNode(*topology_, rank) : RankStatus((*this)[rank]);
  return fmt::format("rank {}{}{}", rank,
                     status.pid == 0 ? "" : fmt::format(" (pid {})", status.pid),
                     status.node.empty() ? "" : " on node " + status.node);
}

Error MemberTable::Blame(ErrorCode code, int rank, std::string_view cause) const {
  return {code, fmt::format("{} {}", Describe(rank), cause), RankList::Of(OnlyRank(rank))};
}

Clock::duration MemberTable::TakeStoppedTime(const RankSet& ranks, Time since, Time now) const {
  std::optional<Clock::duration> least;
  for (const int rank : Members(ranks & present_)) {
    const Clock::duration stopped = (*this)[rank].member->TakeStoppedTime(since, now);
    least = std::min(least.value_or(stopped), stopped);
  }
  return least.value_or(Clock::duration());
}

void MemberTable::CheckFit(const JoinRequest& join) const {
  const int rank = join.rank;
  const auto refuse = [rank](int other, const std::string& conflict) {
    throw Error(ErrorCode::kMismatch, conflict, RankList::Of(OnlyRank(rank) | OnlyRank(other)));
  };
  if (join.world_size != world_size()) {
    const int other = RankList::Of(present_).lowest[0];
    refuse(other, fmt::format("ranks disagree on the world size: rank {} passed {} but rank {} "
                              "passed {}; pass the same on every rank",
                              other, world_size(), rank, join.world_size));
  }
  if (present_[rank]) {
    refuse(rank, fmt::format("pids {} and {} both claim rank {}; give each process its own rank",
                             (*this)[rank].pid, join.pid, rank));
  }
  // A newcomer has planned for the rank and the world size that it asked for.
  const RankSet newcomers = join.rejoin ? newcomers_ & present_ : OnlyRank(rank);
  if ((join.rejoin ? join.rejoin->shrink : shrinks_) && newcomers.any()) {
    refuse(RankList::Of(newcomers).lowest[0],
           fmt::format("a new process joins as {} while others shrink the group; replace the lost "
                       "ranks or shrink, but not both",
                       DescribeRanks(newcomers)));
  }
  if (join.rejoin && first_rejoiner_ && join.rejoin->shrink != shrinks_) {
    refuse(*first_rejoiner_,
           fmt::format("ranks disagree on whether to shrink: rank {} passed {} but rank {} passed "
                       "{}; pass the same on every rank",
                       *first_rejoiner_, shrinks_, rank, !shrinks_));
  }
}

void MemberTable::CheckRoom(const JoinRequest& join) const {
  const auto node = ranks_per_node_.find(NodeOf(join.remote_node.has_value(), join.client));
  const bool is_new = node == ranks_per_node_.end();
  if (is_new ? ranks_per_node_.size() < kMaxNodesPerGroup : node->second < kMaxRanksPerNode) return;
  throw Error(
      ErrorCode::kResourceExhausted,
      is_new
          ? fmt::format("a group may span {} nodes; put more ranks on each", kMaxNodesPerGroup)
          : fmt::format("a group may have {} ranks on one node; use more nodes", kMaxRanksPerNode),
      RankList::Of(OnlyRank(join.rank)));
}

void MemberTable::Set(const JoinRequest& join, GroupMember* member) {
  Entry& entry = entries_[join.rank] = {
      {}, member, member != nullptr ? member->endpoint() : nullptr, join.timeout, join.rejoin};
  entry.rank = join.rank;
  entry.pid = join.pid;
  entry.uid = join.uid;
  entry.client = join.client;
  entry.remote = join.remote_node.has_value();
  entry.node = join.remote_node.value_or("");
  std::erase(local_, &entry);
  if (!entry.remote)
    local_.insert(std::ranges::upper_bound(local_, entry.rank, {}, &Entry::rank), &entry);
  present_[join.rank] = member != nullptr;
  if (member == nullptr) return;
  ranks_[member] = join.rank;
  ++ranks_per_node_[NodeOf(entry.remote, entry.client)];
  if (!join.rejoin) return;
  const Lineage& lineage = join.rejoin->lineage;
  ++parents_.try_emplace(KeyOf(lineage), lineage, 0).first->second.second;
}

void MemberTable::Unlist(Entry& entry) {
  if (entry.member == nullptr) return;
  ranks_.erase(entry.member);
  entry.member = entry.endpoint = nullptr;
  present_.reset(entry.rank);
  const auto node = ranks_per_node_.find(NodeOf(entry.remote, entry.client));
  if (--node->second == 0) ranks_per_node_.erase(node);
  if (!entry.rejoin) return;
  const auto parent = parents_.find(KeyOf(entry.rejoin->lineage));
  if (--parent->second.second == 0) parents_.erase(parent);
}

void MemberTable::Add(const JoinRequest& join, GroupMember& member) {
  CheckFit(join);
  CheckRoom(join);
  Set(join, &member);
  const int rank = join.rank;
  lineage_.epoch = std::max(lineage_.epoch, join.min_epoch);
  lost_.reset(rank);
  newcomers_[rank] = !join.rejoin;
  if (!join.rejoin) return;
  first_rejoiner_ = first_rejoiner_.value_or(rank);
  shrinks_ = join.rejoin->shrink;
  generation_ = std::max(generation_, join.rejoin->generation + 1);
  MarkLost(SetOf(join.rejoin->lost));
}

void MemberTable::Remove(int rank, const Departure& departure) {
  if (formed()) state_ = State::kIncomplete;
  Entry& entry = (*this)[rank];
  Unlist(entry);
  entry.departure = departure;
  const bool gave_up = departure.kind == Departure::Kind::kGaveUp;
  if (!gave_up) lost_.set(rank);
  accountable_[rank] = !gave_up && departure.cause != kLostWithNode.cause;
}

RankSet MemberTable::awaited() const {
  return AllRanks(world_size()) & ~present_ & (shrinks_ ? ~lost_ : ~RankSet());
}

// One rank that has finished a collective shows that all knew of the generation.
Lineage MemberTable::parent() const {
  return parents_.empty() ? Lineage() : parents_.rbegin()->second.first;
}

RankSet MemberTable::Continuing(uint64_t epoch) const {
  RankSet ranks;
  for (const auto& [rank, entry] : entries_) {
    if (entry.rejoin && entry.rejoin->lineage.epoch == epoch) ranks.set(entry.rejoin->rank);
  }
  return ranks;
}

void MemberTable::Follow(const MemberTable& earlier) {
  earlier_ = earlier.origin_;
  accounted_ = earlier.accountable_;
}

size_t MemberTable::CountUnreachable() const {
  // If all have come back, none has missed that generation and gone on with those that it dropped.
  if ((present_ & ~newcomers_) == AllRanks(world_size())) return 0;
  const Lineage earlier = parent();
  const RankSet absent = AllRanks(world_size()) & ~present_ & ~accounted_;
  return size_t{earlier.dropped} + (earlier.spans_nodes != 0 ? absent.count() : 0);
}

bool MemberTable::OutnumbersUnreachable() const {
  if (!shrinks_) return true;
  // Only one daemon can win a tie: that at which the last generation that all knew of has formed.
  const bool wins_tie = earlier_ == Origin::kHere && parent().dropped == 0;
  return present_.count() + (wins_tie ? 1 : 0) > CountUnreachable();
}

void MemberTable::Eject(const RankSet& stale) {
  for (const int rank : Members(stale)) {
    Unlist((*this)[rank]);
    std::erase(local_, &(*this)[rank]);
    entries_.erase(rank);
  }
  lost_.reset();
  accounted_.reset();
  earlier_ = Origin::kUnknown;
  const RankSet rejoiners = present_ & ~newcomers_;
  first_rejoiner_ = rejoiners.any() ? std::optional(Members(rejoiners)[0]) : std::nullopt;
  shrinks_ &= rejoiners.any();
}

void MemberTable::Form() {
  const RankSet newcomers = newcomers_ & present_;
  lineage_.reformed = newcomers != present_ ? 1 : 0;
  lineage_.dropped = CountUnreachable();
  if (present_ == AllRanks(world_size()) && newcomers.count() <= RankList::kCapacity) {
    lineage_.parent = parent().epoch;
    lineage_.newcomers = RankList::Of(newcomers);
  }
  lineage_.spans_nodes = ranks_per_node_.size() > 1 ? 1 : 0;
  std::erase_if(local_, [](const Entry* entry) { return entry->member == nullptr; });
  // The entries stay where they are in memory.
  std::map<int, Entry> joined = std::exchange(entries_, {});
  for (world_size_ = 0; !joined.empty();) {
    auto node = joined.extract(joined.begin());
    if (node.mapped().member == nullptr) continue;
    ranks_[node.mapped().member] = node.key() = node.mapped().rank = world_size_++;
    entries_.insert(entries_.end(), std::move(node));
  }
  present_ = AllRanks(world_size());
  lost_.reset();
  first_rejoiner_.reset();
  shrinks_ = false;
  FinishForming(Origin::kHere);
}

void MemberTable::Install(const Lineage& lineage) {
  lineage_ = lineage;
  FinishForming(Origin::kElsewhere);
}

void MemberTable::FinishForming(Origin origin) {
  state_ = State::kFormed;
  origin_ = origin;
  accountable_.reset();
  for (const auto& [rank, entry] : entries_) {
    accountable_[rank] = !entry.remote;
    processes_.emplace(ProcessOf(entry), rank);
  }
}

void MemberTable::SetTopology(std::shared_ptr<const plan::Topology> topology) {
  topology_ = std::move(topology);
  for (auto& [rank, entry] : entries_) entry.node = topology_->names[topology_->node_of[rank]];
}

}  // namespace gradbus::queue
