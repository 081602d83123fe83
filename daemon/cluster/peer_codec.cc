#include "daemon/cluster/peer_codec.h"

#include <algorithm>
#include <utility>

#include "base/printable.h"
#include "base/version.h"
#include "daemon/auth/handshake.h"
#include "daemon/engine/wire_format.h"

namespace gradbus::cluster {
namespace {

// Raise this with every change to peer.proto, or to what the inter-node executors send each other.
constexpr uint32_t kPeerProtocol = 7;
constexpr Milliseconds kMinTimeout{100};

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

uint64_t RandomNumber() {
  return engine::UnpackAs<uint64_t>(auth::RandomBytes(sizeof(uint64_t))) | 1;
}

std::string DescribeNode(std::string_view name, const NetAddress& address) {
  return fmt::format("{:?} ({})", name.substr(0, kMaxNameBytes), address.host);
}

peer::Version OwnVersion() {
  peer::Version version;
  version.set_protocol(kPeerProtocol);
  version.set_release(kVersion);
  return version;
}

void CheckVersion(const peer::Version& version, std::string_view name, std::string_view own_name) {
  if (version.protocol() == kPeerProtocol) return;
  const std::string release = Printable(version.release().substr(0, kMaxNameBytes));
  Throw(ErrorCode::kUnsupported,
        "node {:?} runs gradbusd {}, which cannot work with gradbusd {} on node {:?}; install the "
        "same version on every node",
        name.substr(0, kMaxNameBytes), release.empty() ? "of an earlier version" : release,
        kVersion, own_name);
}

Milliseconds ReadTimeout(uint64_t milliseconds) {
  return std::max(kMinTimeout, BoundedTimeout(milliseconds));
}

peer::PeerMessage RefusalMessage(uint64_t member, const Error& error) {
  peer::PeerMessage message;
  message.mutable_refusal()->set_member(member);
  Write(error, *message.mutable_refusal()->mutable_failure());
  return message;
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

void Write(const Lineage& lineage, peer::Lineage& message) {
  message.set_epoch(lineage.epoch);
  message.set_parent(lineage.parent);
  for (const int rank : Members(lineage.newcomers.Listed())) message.add_newcomers(rank);
  message.set_reformed(lineage.reformed != 0);
  message.set_spans_nodes(lineage.spans_nodes != 0);
  message.set_dropped(lineage.dropped);
}

Lineage Read(const peer::Lineage& lineage) {
  return {.epoch = lineage.epoch(),
          .parent = lineage.parent(),
          .newcomers = RankList::Of(ReadRanks(lineage.newcomers())),
          .reformed = lineage.reformed() ? 1U : 0U,
          .spans_nodes = lineage.spans_nodes() ? 1U : 0U,
          .dropped = lineage.dropped()};
}

void Write(const std::vector<NetAddress>& standbys, AddressTexts& texts) {
  for (size_t i = 0; i < std::min(standbys.size(), kMaxStandbys); ++i)
    texts.Add(format_as(standbys[i]));
}

std::vector<NetAddress> Read(const AddressTexts& standbys) {
  Expect(std::cmp_less_equal(standbys.size(), kMaxStandbys));
  std::vector<NetAddress> addresses;
  for (const std::string& text : standbys) {
    if (const auto address = NetAddress::Parse(text)) addresses.push_back(*address);
  }
  return addresses;
}

peer::PeerMessage JoinMessage(uint64_t member, uint64_t earlier_member,
                              const JoinRequest& request) {
  peer::PeerMessage message;
  peer::Join& join = *message.mutable_join();
  join.set_member(member);
  join.set_job_name(request.job_name);
  join.set_group_name(request.group_name);
  join.set_rank(request.rank);
  join.set_world_size(request.world_size);
  join.set_timeout_ms(request.timeout.count());
  join.set_pid(request.pid);
  join.set_weight(request.weight);
  join.set_program(request.fingerprint.program);
  if (const auto& rejoin = request.rejoin) {
    peer::Join::RejoinInfo& entry = *join.mutable_rejoin();
    entry.set_generation(rejoin->generation);
    entry.set_shrink(rejoin->shrink);
    Write(rejoin->lost, *entry.mutable_lost());
    entry.set_timeout_ms(rejoin->timeout.count());
    entry.set_earlier_member(earlier_member);
    Write(rejoin->lineage, *entry.mutable_lineage());
  }
  return message;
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
  request.fingerprint.program = join.program();
  if (join.has_rejoin()) {
    const peer::Join::RejoinInfo& entry = join.rejoin();
    request.rejoin = {entry.generation(),    entry.shrink(),
                      Read(entry.lost()),    BoundedTimeout(entry.timeout_ms()),
                      Read(entry.lineage()), join.rank()};
  }
  return request;
}

static_assert(static_cast<int>(Departure::Kind::kLost) == peer::Leave::LOST &&
              static_cast<int>(Departure::Kind::kGaveUp) == peer::Leave::GAVE_UP);

peer::PeerMessage LeaveMessage(uint64_t member, const Departure& departure) {
  peer::PeerMessage message;
  message.mutable_leave()->set_member(member);
  message.mutable_leave()->set_kind(static_cast<peer::Leave::Kind>(departure.kind));
  return message;
}

Departure Read(const peer::Leave& leave) {
  if (leave.kind() == peer::Leave::LEFT) return kLeftGroup;
  return leave.kind() == peer::Leave::GAVE_UP ? kGaveUp : kVanished;
}

peer::PeerMessage GroupFailedMessage(uint64_t group, const queue::GroupFailure& failure) {
  peer::PeerMessage message;
  peer::GroupFailed& failed = *message.mutable_group_failed();
  failed.set_group(group);
  Write(failure.cause, *failed.mutable_cause());
  failed.set_completed(failure.completed);
  failed.set_orderly(failure.orderly);
  return message;
}

queue::GroupFailure Read(const peer::GroupFailed& failed) {
  return {Read(failed.cause()), failed.completed(), failed.orderly()};
}

plan::Topology Read(const peer::GroupFormed& formed, uint64_t daemon) {
  const int nodes = formed.daemons_size();
  const int world_size = formed.nodes_size();
  Expect(nodes <= kMaxNodesPerGroup && formed.names_size() == nodes &&
         formed.peer_ports_size() == nodes && world_size <= kMaxWorldSize &&
         formed.pids_size() == world_size && formed.members_size() == world_size &&
         formed.generation() != 0 && formed.id().size() == engine::Transport::kGroupIdBytes);
  plan::Topology topology = {{},
                             {formed.nodes().begin(), formed.nodes().end()},
                             -1,
                             {formed.pids().begin(), formed.pids().end()}};
  topology.names.reserve(nodes);
  for (const std::string& name : formed.names()) topology.names.push_back(Printable(name));
  int seen = 0;
  for (const int node : topology.node_of) {
    Expect(node >= 0 && node <= seen);
    seen = std::max(seen, node + 1);
  }
  Expect(seen == nodes);
  const auto own = std::ranges::find(formed.daemons(), daemon);
  if (own != formed.daemons().end())
    topology.here = static_cast<int>(own - formed.daemons().begin());
  return topology;
}

void Write(const RankRanges& ranges, RankBounds& bounds) {
  for (const auto [first, last] : ranges) {
    bounds.Add(first);
    bounds.Add(last);
  }
}

RankRanges Read(const RankBounds& bounds) {
  RankRanges ranges;
  for (int i = 1; i < bounds.size(); i += 2) {
    Expect(bounds[i - 1] <= bounds[i] && bounds[i] < kMaxWorldSize);
    ranges.push_back({static_cast<int>(bounds[i - 1]), static_cast<int>(bounds[i])});
  }
  return ranges;
}

peer::PeerMessage Parse(const std::string& bytes) {
  peer::PeerMessage message;
  Expect(message.ParseFromString(bytes));
  return message;
}

}  // namespace gradbus::cluster
