#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "base/error.h"
#include "daemon/plan/crossing.h"

namespace gradbus::queue {

// How a group has failed on one node.
struct Ending {
  Error cause;
  // The operations that had succeeded there. The other nodes have all that they need to finish
  // them, and do so first: a rank that leaves after the last operation fails nobody's.
  uint64_t completed = 0;
  bool quiet = false;
};

// Binds a group to its parts on other nodes. The group and the cluster share it, and each clears
// its function before it lets go. The crossing thus lasts until every node is done with it.
struct Tie {
  plan::Layout layout;
  std::unique_ptr<plan::Crossing> crossing;  // Null unless this node has some ranks but not all.
  std::optional<Ending> verdict;             // From another node.

  std::function<void()> wake;                 // The group's. Call it after setting the verdict.
  std::function<void(const Ending&)> report;  // The cluster's.
};

}  // namespace gradbus::queue
