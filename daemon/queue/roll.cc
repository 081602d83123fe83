#include "daemon/queue/roll.h"

#include <algorithm>

namespace gradbus::queue {

int Roll::RankOf(const RankEndpoint& port) const {
  return std::ranges::find(members_, &port, &Member::port) - members_.begin();
}

std::string Roll::Describe(int rank) const {
  const Member& member = members_[rank];
  return fmt::format("rank {}{}{}", rank,
                     member.pid == 0 ? "" : fmt::format(" (pid {})", member.pid),
                     member.node ? " on node " + *member.node : "");
}

void Roll::CheckFit(const JoinRequest& join) const {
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
                             members_[rank].pid, join.pid, rank));
  }
  // A newcomer has planned for the rank and the world size that it asked for.
  const RankSet newcomers = join.rejoin ? newcomers_ & present_ : OnlyRank(rank);
  if (newcomers.any() && (join.rejoin ? join.rejoin->shrink : shrinks_)) {
    refuse(RankList::Of(newcomers).lowest[0],
           fmt::format("a new process joins as {} while others shrink the group; replace the lost "
                       "ranks or shrink, but not both",
                       DescribeRanks(newcomers)));
  }
  if (join.rejoin && reformer_ && join.rejoin->shrink != shrinks_) {
    refuse(*reformer_,
           fmt::format("ranks disagree on whether to shrink: rank {} passed {} but rank {} passed "
                       "{}; pass the same on every rank",
                       *reformer_, shrinks_, rank, !shrinks_));
  }
}

void Roll::Place(const JoinRequest& join, RankEndpoint* port) {
  members_[join.rank] = {.port = port,
                         .pid = join.pid,
                         .uid = join.uid,
                         .client = join.client,
                         .timeout = join.timeout,
                         .far = join.remote_node.has_value(),
                         .node = join.remote_node};
  present_[join.rank] = port != nullptr;
}

void Roll::Add(const JoinRequest& join, RankEndpoint& port) {
  CheckFit(join);
  Place(join, &port);
  const int rank = join.rank;
  lost_.reset(rank);
  newcomers_[rank] = !join.rejoin;
  if (!join.rejoin) return;
  reformer_ = reformer_.value_or(rank);
  shrinks_ = join.rejoin->shrink;
  generation_ = std::max(generation_, join.rejoin->generation + 1);
  WriteOff(join.rejoin->lost);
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
