// Sets of ranks.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/limits.h"

namespace gradbus {

// Any ranks of a group. It takes 2 KiB, so whatever exists once for each rank or each operation
// uses one of the smaller forms below.
using RankSet = std::bitset<kMaxWorldSize>;

// Ranks of this node, by their index among those. On one node, that is the rank itself.
using LocalRankSet = std::bitset<kMaxRanksPerNode>;

RankSet OnlyRank(int rank);
RankSet AllRanks(int world_size);

// The form in which a set reaches clients: its size, and its lowest members.
struct RankList {
  static constexpr uint32_t kCapacity = 16;

  static RankList Of(const RankSet& set);
  // Adds a rank that is higher than all before.
  void Append(int rank) {
    if (count < kCapacity) lowest[count] = rank;
    ++count;
  }
  // Adds the members of a list that has none in common with this one.
  void Merge(const RankList& other);
  // These return the members that it lists. They are safe on a list that a client has sent.
  std::span<const uint16_t> members() const {
    return {lowest.data(), count < kCapacity ? count : kCapacity};
  }
  RankSet Listed() const;

  uint32_t count = 0;  // May exceed kCapacity.
  std::array<uint16_t, kCapacity> lowest{};
};

// Consecutive ranks.
struct RankRange {
  int first = 0;
  int last = 0;
};
using RankRanges = std::vector<RankRange>;

// These return the ranks in ascending order.
std::vector<int> Members(const RankSet& set);
RankRanges RangesOf(const RankSet& set);

RankSet SetOf(const RankRanges& ranges);

// Returns text such as "rank 3" or "ranks 0, 2, 8-15", which is short however many there are.
std::string DescribeRanks(const RankSet& set);

}  // namespace gradbus
