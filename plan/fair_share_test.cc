#include "plan/fair_share.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

namespace gradbus::plan {
namespace {

// Gives out `turns` equal turns among tenants that always have work, and counts each one's.
std::vector<int> CountTurns(FairShare& share, const std::vector<Tenant>& tenants, int turns) {
  std::vector<int> counts(tenants.size());
  for (int turn = 0; turn < turns; ++turn) {
    const auto next = std::ranges::min_element(
        tenants, [&](const Tenant& a, const Tenant& b) { return share.Precedes(a, b); });
    share.Charge(*next, 64 << 20);
    ++counts[next - tenants.begin()];
  }
  return counts;
}

TEST(FairShareTest, UsersShareEquallyAndTheirJobsByWeight) {
  FairShare share;
  const std::vector<int> turns = CountTurns(share, {{1, 1, 300}, {1, 2, 100}, {2, 3, 1}}, 800);
  EXPECT_NEAR(turns[0], 300, 2);
  EXPECT_NEAR(turns[1], 100, 2);
  EXPECT_NEAR(turns[2], 400, 2);
}

TEST(FairShareTest, AnIdleUserSavesUpNoTurns) {
  FairShare share;
  CountTurns(share, {{1, 1}}, 1000);
  EXPECT_NEAR(CountTurns(share, {{1, 1}, {2, 2}}, 100)[1], 50, 2);
}

}  // namespace
}  // namespace gradbus::plan
