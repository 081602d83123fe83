#include "plan/topology.h"

#include <fmt/format.h>

namespace gradbus::plan {

RankSet Topology::RanksOn(int node) const {
  RankSet ranks;
  for (size_t rank = 0; rank < node_of.size(); ++rank) ranks[rank] = node_of[rank] == node;
  return ranks;
}

std::vector<int> Topology::Peers() const {
  std::vector<int> peers;
  for (int node = 0; node < nodes(); ++node) {
    if (node != here) peers.push_back(node);
  }
  return peers;
}

std::string Topology::Describe(const RankSet& ranks) const {
  // Few nodes are named, so that the rest of an error message still fits.
  constexpr int kMaxNodes = 4;
  std::string text;
  RankSet left = ranks;
  for (int node = 0, named = 0; node < nodes() && named < kMaxNodes; ++node) {
    const RankSet there = ranks & RanksOn(node);
    if (there.none()) continue;
    text += fmt::format("{}{} on node {}", named++ == 0 ? "" : " and ", DescribeRanks(there),
                        names[node]);
    left &= ~there;
  }
  return left.none() ? text : fmt::format("{} and {} elsewhere", text, DescribeRanks(left));
}

}  // namespace gradbus::plan
