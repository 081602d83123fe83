#include "plan/node_tree.h"

#include <set>

namespace gradbus::plan {

NodeTree::NodeTree(int nodes, int here) : here_(here) {
  int capacity = 1;
  while (capacity < nodes) capacity *= kRadix;
  // Each subtree has as few children as can hold its leaves, so the lowest levels are the fullest.
  for (int begin = 0, size = nodes; (capacity /= kRadix) != 0;) {
    Level& level = levels_.emplace_back();
    level.children = (size + capacity - 1) / capacity;
    for (int child = 0; child <= level.children; ++child) {
      level.bounds.at(child) =
          begin + (child * (size / level.children)) + std::min(child, size % level.children);
    }
    level.own = level.ChildOf(here);
    begin = level.bounds.at(level.own);
    size = level.bounds.at(level.own + 1) - begin;
  }
  std::ranges::reverse(levels_);
}

std::vector<int> NodeTree::PartnersAt(int level) const {
  const Level& at = levels_[level];
  std::vector<int> partners;
  for (int child = 0; child < at.children; ++child) {
    if (child != at.own) partners.push_back(at.PartnerIn(child, here_));
  }
  return partners;
}

std::vector<int> NodeTree::DependentsAt(int level) const {
  const Level& at = levels_[level];
  std::vector<int> dependents;
  for (int child = 0; child < at.children; ++child) {
    if (child == at.own) continue;
    for (int node = at.PartnerIn(child, here_); node < at.bounds.at(child + 1); ++node) {
      if (at.PartnerIn(at.own, node) != here_) break;
      dependents.push_back(node);
    }
  }
  return dependents;
}

std::vector<int> NodeTree::Neighbours() const {
  std::set<int> neighbours;
  for (int level = 0; level < std::ssize(levels_); ++level) {
    for (const std::vector<int>& nodes : {PartnersAt(level), DependentsAt(level)})
      neighbours.insert(nodes.begin(), nodes.end());
  }
  return {neighbours.begin(), neighbours.end()};
}

}  // namespace gradbus::plan
