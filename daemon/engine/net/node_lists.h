#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "plan/node_tree.h"
#include "plan/topology.h"
#include "plan/transfers.h"

namespace gradbus::engine::net {

// The nodes of some ranks of a group.
struct NodeList {
  // Returns the place in `nodes` of one that is there.
  int IndexOf(int node) const {
    const auto found =
        ascends ? std::ranges::lower_bound(nodes, node) : std::ranges::find(nodes, node);
    return static_cast<int>(found - nodes.begin());
  }

  std::vector<int> nodes;  // In the order of their lowest ranks.
  std::vector<int> sorted;
  bool ascends = false;                // Whether those two are equal.
  std::optional<plan::NodeTree> tree;  // Over `nodes`. It is empty unless this node is among them.
};

// Remembers the lists that a group's transfers need, so that no step has to look at every rank.
class NodeLists {
 public:
  // Borrows `topology`.
  explicit NodeLists(const plan::Topology& topology) : topology_(topology) {}

  const plan::Topology& topology() const { return topology_; }

  // The list lasts as long as this object.
  const NodeList& Of(const plan::Ranks& ranks) {
    const auto [entry, added] = lists_.try_emplace(ranks);
    NodeList& list = entry->second;
    if (!added) return list;
    list.sorted = list.nodes = plan::LocationsOf(ranks, topology_.node_of);
    std::ranges::sort(list.sorted);
    list.ascends = list.sorted == list.nodes;
    if (std::ranges::binary_search(list.sorted, topology_.here))
      list.tree.emplace(static_cast<int>(list.nodes.size()), list.IndexOf(topology_.here));
    return list;
  }
  const NodeList& All() { return Of({0, static_cast<uint32_t>(topology_.world_size())}); }

 private:
  const plan::Topology& topology_;
  std::map<plan::Ranks, NodeList> lists_;
};

}  // namespace gradbus::engine::net
