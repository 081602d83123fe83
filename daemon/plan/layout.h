#pragma once

#include <string>
#include <vector>

#include "base/ranks.h"

namespace gradbus::plan {

// Where a group's ranks are. Nodes are numbered in the order of their lowest ranks.
struct Layout {
  int nodes() const { return static_cast<int>(names.size()); }
  RankSet RanksOn(int node) const;
  // Every node but this one.
  std::vector<int> Peers() const;
  // `ranks 2, 3 on node "b" (10.0.0.2) and rank 4 on node ...`.
  std::string Describe(const RankSet& ranks) const;

  std::vector<std::string> names;  // By node, fit for messages.
  std::vector<int> node_of;        // By rank.
  int here = -1;                   // If this node has none of the ranks.
};

}  // namespace gradbus::plan
