#include "daemon/queue/member_table.h"

#include <algorithm>

namespace gradbus::queue {

int MemberTable::RankOf(const GroupMember& member) const {
  return std::ranges::find(entries_, &member, &Entry::member) - entries_.begin();
}

std::string MemberTable::Describe(int rank) const {
  const Entry& entry = entries_[rank];
  return fmt::format("rank {}{}{}", rank, entry.pid == 0 ? "" : fmt::format(" (pid {})", entry.pid),
                     entry.node.empty() ? "" : " on node " + entry.node);
}

Error MemberTable::Blame(ErrorCode code, int rank, std::string_view cause) const {
  return {code, fmt::format("{} {}", Describe(rank), cause), RankList::Of(OnlyRank(rank))};
}

Clock::duration MemberTable::TakeStoppedTime(const RankSet& ranks, Time since, Time now) const {
  std::optional<Clock::duration> least;
  for (const int rank : Members(ranks & present_)) {
    const Clock::duration stopped = entries_[rank].member->TakeStoppedTime(since, now);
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
                             entries_[rank].pid, join.pid, rank));
  }
  // A newcomer has planned for the rank and the world size that it asked for.
  const RankSet newcomers = join.rejoin ? newcomers_ & present_ : OnlyRank(rank);
  if (newcomers.any() && (join.rejoin ? join.rejoin->shrink : shrinks_)) {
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

void MemberTable::Set(const JoinRequest& join, GroupMember* member) {
  Entry& entry = entries_[join.rank] = {
      {}, member, member != nullptr ? member->endpoint() : nullptr, join.timeout, join.rejoin};
  entry.pid = join.pid;
  entry.uid = join.uid;
  entry.client = join.client;
  entry.remote = join.remote_node.has_value();
  entry.node = join.remote_node.value_or("");
  present_[join.rank] = member != nullptr;
}

void MemberTable::Add(const JoinRequest& join, GroupMember& member) {
  CheckFit(join);
  Set(join, &member);
  const int rank = join.rank;
  lineage_.epoch = std::max(lineage_.epoch, join.min_epoch);
  lost_.reset(rank);
  newcomers_[rank] = !join.rejoin;
  if (!join.rejoin) return;
  first_rejoiner_ = first_rejoiner_.value_or(rank);
  shrinks_ = join.rejoin->shrink;
  generation_ = std::max(generation_, join.rejoin->generation + 1);
  MarkLost(join.rejoin->lost);
}

void MemberTable::Remove(int rank, const Departure& departure) {
  if (formed()) state_ = State::kIncomplete;
  entries_[rank].member = entries_[rank].endpoint = nullptr;
  entries_[rank].departure = departure;
  present_.reset(rank);
  if (departure.kind != Departure::Kind::kGaveUp) lost_.set(rank);
}

RankSet MemberTable::awaited() const {
  return AllRanks(world_size()) & ~present_ & (shrinks_ ? ~lost_ : ~RankSet());
}

Lineage MemberTable::parent() const {
  Lineage latest;
  for (const Entry& entry : entries_) {
    if (entry.member == nullptr || !entry.rejoin) continue;
    const Lineage& lineage = entry.rejoin->lineage;
    // One rank that has finished a collective shows that all knew of the generation.
    if (lineage.epoch > latest.epoch ||
        (lineage.epoch == latest.epoch && lineage.dropped < latest.dropped)) {
      latest = lineage;
    }
  }
  return latest;
}

bool MemberTable::Continues(uint64_t epoch, int rank) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return entry.rejoin && entry.rejoin->lineage.epoch == epoch && entry.rejoin->rank == rank;
  });
}

void MemberTable::Follow(const MemberTable& earlier) {
  earlier_ = earlier.origin_;
  for (int rank = 0; rank < earlier.world_size(); ++rank) {
    const std::optional<Departure>& departure = earlier[rank].departure;
    accounted_[rank] = departure ? departure->kind != Departure::Kind::kGaveUp &&
                                       departure->cause != kLostWithNode.cause
                                 : !earlier[rank].remote;
  }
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
  for (const int rank : Members(stale)) entries_[rank] = {};
  present_ &= ~stale;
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
  std::erase_if(entries_, [](const Entry& entry) { return entry.member == nullptr; });
  const auto elsewhere = [&](const Entry& entry) {
    return entry.remote != entries_[0].remote ||
           (entry.remote && entry.client != entries_[0].client);
  };
  lineage_.spans_nodes = std::ranges::any_of(entries_, elsewhere) ? 1 : 0;
  present_ = AllRanks(world_size());
  lost_.reset();
  first_rejoiner_.reset();
  shrinks_ = false;
  state_ = State::kFormed;
  origin_ = Origin::kHere;
}

void MemberTable::Install(const Lineage& lineage) {
  lineage_ = lineage;
  state_ = State::kFormed;
  origin_ = Origin::kElsewhere;
}

}  // namespace gradbus::queue
