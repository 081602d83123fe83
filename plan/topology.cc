#include "plan/topology.h"

#include <fmt/format.h>

namespace gradbus::plan {

RankSet Topology::RanksOn(int node) const {
  RankSet ranks;
  for (size_t rank = 0; rank < node_of.size(); ++rank) {
    if (node_of[rank] == node) ranks[rank] = true;
  }
  return ranks;
}

std::string Topology::Describe(const RankSet& ranks) const {
  // Few nodes are named, so that the rest of an error message still fits.
  constexpr int kMaxNamed = 4;
  std::string text;
  RankSet left = ranks;
  for (int named = 0; named < kMaxNamed && left.any(); ++named) {
    const int node = node_of[Members(left).front()];
    const RankSet there = left & RanksOn(node);
    text += fmt::format("{}{} on node {}", named == 0 ? "" : " and ", DescribeRanks(there),
                        names[node]);
    left &= ~there;
  }
  return left.none() ? text : fmt::format("{} and {} elsewhere", text, DescribeRanks(left));
}

}  // namespace gradbus::plan
