#include "plan/node_tree.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>

namespace gradbus::plan {
namespace {

using testing::Contains;
using testing::ElementsAre;

TEST(NodeTreeTest, UpToFourNodesAreAllPartners) {
  EXPECT_TRUE(NodeTree(1, 0).levels().empty());
  EXPECT_THAT(NodeTree(4, 2).Neighbours(), ElementsAre(0, 1, 3));
  EXPECT_THAT(NodeTree(5, 2).Neighbours(), ElementsAre(0, 1, 4));
}

TEST(NodeTreeTest, EveryNodeHearsOfEveryOtherOnceAndInOrder) {
  for (const int nodes : {2, 3, 4, 5, 7, 16, 17, 48, 65, 100, 257}) {
    std::vector<NodeTree> trees;
    std::vector<std::vector<int>> heard;
    for (int node = 0; node < nodes; ++node) {
      trees.emplace_back(nodes, node);
      heard.push_back({node});
    }
    for (int level = 0; level < std::ssize(trees[0].levels()); ++level) {
      const std::vector<std::vector<int>> before = heard;
      size_t partners = 0;
      size_t dependents = 0;
      for (int node = 0; node < nodes; ++node) {
        const NodeTree::Level& at = trees[node].levels().at(level);
        heard[node].clear();
        for (int child = 0; child < at.children; ++child) {
          const std::vector<int>& news = before[at.PartnerIn(child, node)];
          heard[node].insert(heard[node].end(), news.begin(), news.end());
        }
        for (const int partner : trees[node].PartnersAt(level))
          ASSERT_THAT(trees[partner].DependentsAt(level), Contains(node)) << nodes;
        partners += trees[node].PartnersAt(level).size();
        dependents += trees[node].DependentsAt(level).size();
      }
      ASSERT_EQ(partners, dependents) << nodes;
    }
    std::vector<int> all(nodes);
    std::iota(all.begin(), all.end(), 0);
    ASSERT_THAT(heard, testing::Each(all)) << nodes;
  }
}

TEST(NodeTreeTest, TheLargestGroupsHaveSixLevelsAndFewNeighbours) {
  for (const int nodes : {1025, 2047, 2048}) {
    for (int node = 0; node < nodes; ++node) {
      const NodeTree tree(nodes, node);
      ASSERT_EQ(tree.levels().size(), 6);
      // At each level there are three partners, and at most three further dependents.
      ASSERT_LE(tree.Neighbours().size(), 6 * (3 + 3));
    }
  }
}

}  // namespace
}  // namespace gradbus::plan
