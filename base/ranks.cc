#include "base/ranks.h"

#include <fmt/format.h>

#include <algorithm>

namespace gradbus {

RankList RankList::Of(const RankSet& set) {
  RankList list;
  if (set.none()) return list;
  for (int rank = 0; rank < kMaxWorldSize; ++rank) {
    if (!set[rank]) continue;
    if (list.count < kCapacity) list.lowest[list.count] = rank;
    ++list.count;
  }
  return list;
}

RankSet RankList::Listed() const {
  RankSet set;
  for (uint32_t i = 0; i < std::min(count, kCapacity); ++i) {
    if (lowest[i] < kMaxWorldSize) set.set(lowest[i]);
  }
  return set;
}

std::vector<int> Members(const RankSet& set) {
  std::vector<int> members;
  for (int rank = 0; rank < kMaxWorldSize; ++rank) {
    if (set[rank]) members.push_back(rank);
  }
  return members;
}

std::string DescribeRanks(const RankSet& set) {
  const RankList list = RankList::Of(set);
  const uint32_t shown = std::min(list.count, RankList::kCapacity);
  std::string text = list.count == 1 ? "rank" : "ranks";
  for (uint32_t i = 0; i < shown; ++i) {
    text += fmt::format("{} {}", i == 0 ? "" : ",", list.lowest[i]);
  }
  if (shown < list.count) text += fmt::format(" and {} more", list.count - shown);
  return text;
}

}  // namespace gradbus
