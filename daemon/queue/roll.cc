#include "daemon/queue/roll.h"

#include <algorithm>

namespace gradbus::queue {

int Roll::RankOf(const RankPort& port) const {
  return std::ranges::find(members_, &port, &Member::port) - members_.begin();
}

std::string Roll::Describe(int rank) const {
  const Member& member = members_[rank];
  return fmt::format("rank {}{}{}", rank,
                     member.pid == 0 ? "" : fmt::format(" (pid {})", member.pid),
                     member.node ? " on node " + *member.node : "");
}

void Roll::CheckFit(const Membership& membership) const {
  const int rank = membership.rank;
  const auto refuse = [rank](int other, const std::string& conflict) {
    throw Error(ErrorCode::kMismatch, conflict, RankList::Of(OnlyRank(rank) | OnlyRank(other)));
  };
  if (membership.world_size != world_size()) {
    const int other = RankList::Of(present_).lowest[0];
    refuse(other, fmt::format("ranks disagree on the world size: rank {} passed {} but rank {} "
                              "passed {}; pass the same on every rank",
                              other, world_size(), rank, membership.world_size));
  }
  if (present_[rank]) {
    refuse(rank, fmt::format("pids {} and {} both claim rank {}; give each process its own rank",
                             members_[rank].pid, membership.pid, rank));
  }
  // A newcomer has planned for the rank and the world size that it asked for.
  const RankSet newcomers = membership.comeback ? newcomers_ & present_ : OnlyRank(rank);
  if (newcomers.any() && (membership.comeback ? membership.comeback->shrink : shrinks_)) {
    refuse(RankList::Of(newcomers).lowest[0],
           fmt::format("a new process joins as {} while others shrink the group; replace the lost "
                       "ranks or shrink, but not both",
                       DescribeRanks(newcomers)));
  }
  if (membership.comeback && reformer_ && membership.comeback->shrink != shrinks_) {
    refuse(*reformer_,
           fmt::format("ranks disagree on whether to shrink: rank {} passed {} but rank {} passed "
                       "{}; pass the same on every rank",
                       *reformer_, shrinks_, rank, !shrinks_));
  }
}

void Roll::Place(const Membership& membership, RankPort* port) {
  members_[membership.rank] = {.port = port,
                               .pid = membership.pid,
                               .uid = membership.uid,
                               .client = membership.client,
                               .timeout = membership.timeout,
                               .far = membership.far_node.has_value(),
                               .node = membership.far_node};
  present_[membership.rank] = port != nullptr;
}

void Roll::Add(const Membership& membership, RankPort& port) {
  CheckFit(membership);
  Place(membership, &port);
  const int rank = membership.rank;
  lost_.reset(rank);
  newcomers_[rank] = !membership.comeback;
  if (!membership.comeback) return;
  reformer_ = reformer_.value_or(rank);
  shrinks_ = membership.comeback->shrink;
  generation_ = std::max(generation_, membership.comeback->generation + 1);
  WriteOff(membership.comeback->lost);
}

void Roll::Remove(int rank, const Departure& departure) {
  members_[rank].port = nullptr;
  members_[rank].departure = departure;
  present_.reset(rank);
  if (departure.kind != Departure::Kind::kGaveUp) lost_.set(rank);
}

RankSet Roll::awaited() const {
  return AllRanks(world_size()) & ~present_ & (shrinks_ ? ~lost_ : ~RankSet());
}

void Roll::CloseRanks() {
  std::erase_if(members_, [](const Member& member) { return member.port == nullptr; });
  present_ = AllRanks(world_size());
  lost_.reset();
  reformer_.reset();
  shrinks_ = false;
}

}  // namespace gradbus::queue
