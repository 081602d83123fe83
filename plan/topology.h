#pragma once

#include <string>
#include <vector>

#include "base/ranks.h"

namespace gradbus::plan {

// Says on which node each rank of a group is. Nodes are numbered in the order of their lowest
// ranks.
struct Topology {
  int nodes() const { return static_cast<int>(names.size()); }
  int world_size() const { return static_cast<int>(node_of.size()); }
  // This looks at every rank, so it is for errors and not for operations.
  RankSet RanksOn(int node) const;
  // Returns text such as `ranks 2, 3 on node "b" (10.0.0.2) and rank 4 on node ...`.
  std::string Describe(const RankSet& ranks) const;

  std::vector<std::string> names;  // By node. They are safe to print.
  std::vector<int> node_of;        // By rank.
  int here = -1;                   // This node's number, or -1 if it has none of the ranks.
  std::vector<int> pids{};         // By rank. NOLINT(readability-redundant-member-init)
};

}  // namespace gradbus::plan
