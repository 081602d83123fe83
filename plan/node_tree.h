#pragma once

#include <algorithm>
#include <array>
#include <vector>

namespace gradbus::plan {

// The tree over which nodes agree, reduce and distribute, as one of them sees it. The nodes are its
// leaves, numbered from 0. A subtree's leaves are consecutive, and all leaves have the same depth.
//
// A node talks only to its partners, which have its own place in the sibling subtrees of each
// level. That makes about 3 log4(n) partners, and news reaches every node in log4(n) trips. Sums
// are added up this tree whatever the algorithm, so they depend only on where the ranks are.
class NodeTree {
 public:
  static constexpr int kRadix = 4;

  // The children of the subtree that holds this node at some level. Their sizes differ by at most
  // 1.
  struct Level {
    int ChildOf(int node) const {
      return static_cast<int>(std::upper_bound(&bounds[1], &bounds[children], node) - &bounds[1]);
    }
    // Returns the partner of `node`, which must be in this subtree, within `child`.
    int PartnerIn(int child, int node) const {
      return std::min(bounds[child] + node - bounds[ChildOf(node)], bounds[child + 1] - 1);
    }

    int children = 0;
    int own = 0;                           // The child that holds this node.
    std::array<int, kRadix + 1> bounds{};  // Each child's first leaf, and then the end.
  };

  NodeTree(int nodes, int here);

  int here() const { return here_; }
  // Returns the levels from the leaves up. There are none if this node is alone.
  const std::vector<Level>& levels() const { return levels_; }
  // Returns this node's partners at a level, in order.
  std::vector<int> PartnersAt(int level) const;
  // Returns the nodes whose partner this one is at a level. They differ from its own partners only
  // at the ends of subtrees of unequal size.
  std::vector<int> DependentsAt(int level) const;
  // Returns all partners and dependents.
  std::vector<int> Neighbours() const;

 private:
  int here_;
  std::vector<Level> levels_;
};

}  // namespace gradbus::plan
