#include "base/ranks.h"

#include <fmt/format.h>

#include <algorithm>

namespace gradbus {

RankSet OnlyRank(int rank) { return RankSet().set(rank); }

RankSet AllRanks(int world_size) { return ~RankSet() >> (kMaxWorldSize - world_size); }

RankList RankList::Of(const RankSet& set) {
  RankList list;
  for (const int rank : Members(set)) list.Append(rank);
  return list;
}

void RankList::Merge(const RankList& other) {
  if (other.count == 0) return;
  const uint32_t total = count + other.count;
  *this = Of(Listed() | other.Listed());
  count = total;
}

RankSet RankList::Listed() const {
  RankSet set;
  for (const int rank : members()) {
    if (rank < kMaxWorldSize) set.set(rank);
  }
  return set;
}

std::vector<int> Members(const RankSet& set) {
  std::vector<int> members;
  // These extensions of libstdc++ skip a word at a time.
  for (size_t rank = set._Find_first(); rank < set.size(); rank = set._Find_next(rank))
    members.push_back(static_cast<int>(rank));
  return members;
}

RankRanges RangesOf(const RankSet& set) {
  RankRanges ranges;
  for (const int rank : Members(set)) {
    if (ranges.empty() || ranges.back().last != rank - 1) ranges.push_back({rank, rank});
    ranges.back().last = rank;
  }
  return ranges;
}

RankSet SetOf(const RankRanges& ranges) {
  RankSet set;
  for (const auto [first, last] : ranges) set |= AllRanks(last + 1 - first) << first;
  return set;
}

std::string DescribeRanks(const RankSet& set) {
  constexpr int kShortestRange = 4;
  size_t left = set.count();
  std::string text = left == 1 ? "rank" : "ranks";
  uint32_t items = 0;
  for (const auto [first, last] : RangesOf(set)) {
    const int length = last + 1 - first >= kShortestRange ? last + 1 - first : 1;
    for (int rank = first; rank <= last && items < RankList::kCapacity; rank += length) {
      text += fmt::format("{} {}", items++ == 0 ? "" : ",", rank);
      if (length > 1) text += fmt::format("-{}", last);
      left -= length;
    }
  }
  if (left != 0) text += fmt::format(" and {} more", left);
  return text;
}

}  // namespace gradbus
