// Sets of ranks.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <string>
#include <vector>

#include "base/limits.h"

namespace gradbus {

using RankSet = std::bitset<kMaxWorldSize>;

inline RankSet OnlyRank(int rank) { return RankSet().set(rank); }

inline RankSet AllRanks(int world_size) { return ~RankSet() >> (kMaxWorldSize - world_size); }

// The form in which a set reaches clients: its size, and its lowest members.
struct RankList {
  static constexpr uint32_t kCapacity = 16;

  static RankList Of(const RankSet& set);
  // Returns the members that it lists. It is safe on a list that a client has sent.
  RankSet Listed() const;

  uint32_t count = 0;  // May exceed kCapacity.
  std::array<uint16_t, kCapacity> lowest{};
};

// Returns the ranks in ascending order.
std::vector<int> Members(const RankSet& set);

// Returns text such as "rank 3" or "ranks 0, 2, 5".
std::string DescribeRanks(const RankSet& set);

}  // namespace gradbus
