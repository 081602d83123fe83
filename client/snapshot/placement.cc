#include "client/snapshot/placement.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/ranks.h"

namespace gradbus::client::snapshot {
namespace {

// A replicated buffer is cut at multiples of this, so that a small one is copied by a single rank.
constexpr uint64_t kSplitUnit = uint64_t{64} << 10;

// The ranks that commit one replicated buffer, as one of them sees them.
struct ReplicaSet {
  Replica first;
  int first_rank = 0;
  uint64_t on_this_node = 0;
  uint64_t position = 0;  // Of this rank, among those.
  bool on_other_nodes = false;
};

[[noreturn]] void ThrowUnequal(const ReplicaSet& set, const Replica& other, int other_rank,
                               std::span<const Buffer> buffers) {
  const auto own = std::ranges::find(buffers, other.name, &Buffer::hash);
  throw Error(
      ErrorCode::kMismatch,
      fmt::format(
          "{} is marked as replicated, but {}; keep it equal on those ranks, or do not mark it",
          own != buffers.end() ? fmt::format("buffer {:?}", own->name) : "a buffer of other ranks",
          set.first.size == other.size
              ? fmt::format("its bytes differ between ranks {} and {}", set.first_rank, other_rank)
              : fmt::format("it has {} bytes on rank {} and {} on rank {}", set.first.size,
                            set.first_rank, other.size, other_rank)),
      RankList::Of(OnlyRank(set.first_rank) | OnlyRank(other_rank)));
}

std::unordered_map<uint64_t, ReplicaSet> FindReplicaSets(const Nodes& nodes, int rank,
                                                         std::span<const Buffer> buffers,
                                                         std::span<const Replica> replicas) {
  std::unordered_map<uint64_t, ReplicaSet> sets;
  const size_t longest = replicas.size() / nodes.world_size();
  for (int other = 0; other < nodes.world_size(); ++other) {
    for (const Replica& replica : replicas.subspan(other * longest, longest)) {
      if (replica.name == 0) break;
      ReplicaSet& set = sets.try_emplace(replica.name, ReplicaSet{replica, other}).first->second;
      if (set.first.size != replica.size || set.first.fingerprint != replica.fingerprint)
        ThrowUnequal(set, replica, other, buffers);
      if (other == rank) set.position = set.on_this_node;
      if (nodes.NodeOf(other) == nodes.NodeOf(rank)) {
        ++set.on_this_node;
      } else {
        set.on_other_nodes = true;
      }
    }
  }
  return sets;
}

void TakeShare(const ReplicaSet& set, Entry& entry) {
  const uint64_t units = (entry.size + kSplitUnit - 1) / kSplitUnit;
  // The name rotates the shares, so that no rank gets all the small buffers.
  const uint64_t share = (set.position + (entry.name >> 1)) % set.on_this_node;
  const auto boundary = [&](uint64_t index) {
    return std::min(entry.size, units * index / set.on_this_node * kSplitUnit);
  };
  entry.begin = boundary(share);
  entry.length = boundary(share + 1) - entry.begin;
}

}  // namespace

Nodes::Nodes(std::span<const uint64_t> daemons) {
  std::unordered_map<uint64_t, size_t> numbers;
  for (const uint64_t daemon : daemons) {
    const auto [number, is_new] = numbers.try_emplace(daemon, ranks_.size());
    if (is_new) ranks_.emplace_back();
    ranks_[number->second].push_back(world_size());
    node_of_.push_back(number->second);
  }
}

int Nodes::MirrorOf(int rank) const {
  const std::vector<int>& here = RanksOn(NodeOf(rank));
  const std::vector<int>& next = RanksOn((NodeOf(rank) + 1) % count());
  return next[(std::ranges::find(here, rank) - here.begin()) % next.size()];
}

std::vector<int> Nodes::MirroredBy(int rank) const {
  if (count() == 1) return {};
  std::vector<int> ranks = RanksOn((NodeOf(rank) + count() - 1) % count());
  std::erase_if(ranks, [&](int other) { return MirrorOf(other) != rank; });
  return ranks;
}

FilePlan PlanFile(const Nodes& nodes, int rank, std::span<const Buffer> buffers,
                  std::span<const Replica> replicas) {
  const auto sets = FindReplicaSets(nodes, rank, buffers, replicas);
  FilePlan plan = {{{.name = kPlaceholderName, .rank = rank}}, {Buffer()}};
  plan.sources.insert(plan.sources.end(), buffers.begin(), buffers.end());
  const auto unmirrored = std::ranges::stable_partition(plan.sources, [&](const Buffer& buffer) {
    return !buffer.replicated || !sets.at(buffer.hash).on_other_nodes;
  });
  for (const Buffer& buffer : std::span(plan.sources).subspan(1)) {
    Entry& entry = plan.entries.emplace_back(Entry{.name = buffer.hash,
                                                   .size = buffer.size,
                                                   .length = buffer.size,
                                                   .rank = rank,
                                                   .replicated = buffer.replicated ? 1U : 0U});
    if (buffer.replicated) TakeShare(sets.at(buffer.hash), entry);
  }
  plan.bytes = LayOut(plan.entries);
  const Entry& last_mirrored = plan.entries[plan.entries.size() - unmirrored.size() - 1];
  plan.mirrored_bytes = last_mirrored.offset + last_mirrored.length;
  return plan;
}

}  // namespace gradbus::client::snapshot
