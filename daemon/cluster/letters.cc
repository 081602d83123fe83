#include "daemon/cluster/letters.h"

#include <algorithm>
#include <utility>

#include "base/printable.h"

namespace gradbus::cluster {
namespace {

constexpr Milliseconds kShortestTimeout{100};

template <class Ranks>
RankSet ReadRanks(const Ranks& ranks) {
  RankSet set;
  for (const uint32_t rank : ranks) {
    Expect(rank < set.size());
    set.set(rank);
  }
  return set;
}

void Write(const Error& error, peer::Failure& failure) {
  failure.set_code(static_cast<uint32_t>(error.code()));
  failure.set_message(error.message());
  failure.set_rank_count(error.ranks().count);
  for (const int rank : Members(error.ranks().Listed())) failure.add_ranks(rank);
}

}  // namespace

void Expect(bool condition) {
  if (!condition) Throw(ErrorCode::kUnsupported, "sent what this gradbusd cannot read");
}

std::string NodeTitle(std::string_view name, const NetAddress& address) {
  return fmt::format("{:?} ({})", name.substr(0, kMaxNameBytes), address.host);
}

Milliseconds ReadTimeout(uint64_t milliseconds) {
  return std::max(kShortestTimeout, BoundedTimeout(milliseconds));
}

peer::Letter RefusalLetter(uint64_t seat, const Error& error) {
  peer::Letter letter;
  letter.mutable_refusal()->set_seat(seat);
  Write(error, *letter.mutable_refusal()->mutable_failure());
  return letter;
}

Error Read(const peer::Failure& failure) {
  RankList ranks = RankList::Of(ReadRanks(failure.ranks()));
  if (ranks.count == RankList::kCapacity) {
    ranks.count = std::clamp<uint32_t>(failure.rank_count(), ranks.count, kMaxWorldSize);
  }
  auto code = static_cast<ErrorCode>(failure.code());
  if (code < ErrorCode::kInvalidArgument || code > ErrorCode::kGpuFailed)
    code = ErrorCode::kInternal;
  return {code, Printable(failure.message()), ranks};
}

peer::Letter JoinLetter(uint64_t seat, uint64_t earlier_seat, const JoinRequest& request) {
  peer::Letter letter;
  peer::Join& join = *letter.mutable_join();
  join.set_seat(seat);
  join.set_job_name(request.job_name);
  join.set_group_name(request.group_name);
  join.set_rank(request.rank);
  join.set_world_size(request.world_size);
  join.set_timeout_ms(request.timeout.count());
  join.set_pid(request.pid);
  join.set_weight(request.weight);
  if (const auto& rejoin = request.rejoin) {
    peer::Join::RejoinInfo& entry = *join.mutable_rejoin();
    entry.set_generation(rejoin->generation);
    entry.set_shrink(rejoin->shrink);
    for (const int rank : Members(rejoin->lost)) entry.add_lost(rank);
    entry.set_timeout_ms(rejoin->timeout.count());
    entry.set_earlier_seat(earlier_seat);
  }
  return letter;
}

JoinRequest Read(const peer::Join& join) {
  CheckRank(join.rank(), join.world_size());
  CheckWeight(join.weight());
  CheckNameLength(join.job_name(), "job");
  CheckNameLength(join.group_name(), "group");
  JoinRequest request;
  request.job_name = join.job_name();
  request.group_name = join.group_name();
  request.rank = join.rank();
  request.world_size = join.world_size();
  request.timeout = BoundedTimeout(join.timeout_ms());
  request.pid = join.pid();
  request.weight = join.weight();
  if (join.has_rejoin()) {
    const peer::Join::RejoinInfo& entry = join.rejoin();
    request.rejoin = {entry.generation(), entry.shrink(), ReadRanks(entry.lost()),
                      BoundedTimeout(entry.timeout_ms())};
  }
  return request;
}

static_assert(static_cast<int>(Departure::Kind::kLost) == peer::Leave::LOST &&
              static_cast<int>(Departure::Kind::kGaveUp) == peer::Leave::GAVE_UP);

peer::Letter LeaveLetter(uint64_t seat, const Departure& departure) {
  peer::Letter letter;
  letter.mutable_leave()->set_seat(seat);
  letter.mutable_leave()->set_kind(static_cast<peer::Leave::Kind>(departure.kind));
  return letter;
}

Departure Read(const peer::Leave& leave) {
  if (leave.kind() == peer::Leave::LEFT) return kLeftGroup;
  return leave.kind() == peer::Leave::GAVE_UP ? kGaveUp : kVanished;
}

peer::Letter EndedLetter(uint64_t group, const queue::Ending& ending) {
  peer::Letter letter;
  peer::Ended& ended = *letter.mutable_ended();
  ended.set_group(group);
  Write(ending.cause, *ended.mutable_cause());
  ended.set_completed(ending.completed);
  ended.set_quiet(ending.quiet);
  return letter;
}

queue::Ending Read(const peer::Ended& ended) {
  return {Read(ended.cause()), ended.completed(), ended.quiet()};
}

plan::Layout Read(const peer::Formed& formed) {
  plan::Layout layout;
  for (const std::string& name : formed.nodes()) layout.names.push_back(Printable(name));
  Expect(formed.members_size() <= kMaxWorldSize && formed.generation() != 0);
  uint32_t nodes = 0;
  for (const peer::Formed::Member& member : formed.members()) {
    Expect(member.node() <= nodes);
    nodes = std::max(nodes, member.node() + 1);
    layout.node_of.push_back(static_cast<int>(member.node()));
  }
  Expect(nodes == layout.names.size() && formed.here() < nodes);
  layout.here = static_cast<int>(formed.here());
  return layout;
}

}  // namespace gradbus::cluster
