#pragma once

#include <algorithm>
#include <cstdint>

#include "base/ranks.h"

namespace gradbus {

// Says where one generation of a group comes from. Its ranks bring it along when they rejoin, so a
// daemon that has never seen the group can tell its latest ranks from stale ones.
//
// It lies in the channel and crosses the socket.
struct Lineage {
  // Whether a process that was `rank` in the generation of `its_epoch` still has a place. That
  // holds for the parent's ranks too, which may not have heard that this generation has formed.
  bool Admits(uint64_t its_epoch, int rank) const {
    return its_epoch >= epoch || (parent != 0 && its_epoch == parent &&
                                  std::ranges::count(newcomers.members(), rank) == 0);
  }

  // The time of its forming by the wall clock, or else just after its parent's. Unlike the number
  // of the generation, it also grows when a launcher starts all ranks anew.
  uint64_t epoch = 0;
  // The epoch that its ranks came from. It is 0 unless all but `newcomers` have kept their numbers.
  uint64_t parent = 0;
  RankList newcomers;
  uint32_t reformed = 0;     // 1 if any of its ranks has rejoined.
  uint32_t spans_nodes = 0;  // 1 if its ranks use several daemons.
  // How many ranks that may be alive were dropped since the group last finished a collective. Until
  // it does, some of its own ranks may not know of this generation, and go on with those.
  uint32_t dropped = 0;
};
static_assert(sizeof(Lineage) == 64);

}  // namespace gradbus
