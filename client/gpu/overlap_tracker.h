#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "client/local_op.h"

namespace gradbus::client {

// Finds out which of a group's operations may run side by side. The daemon cannot, since it may map
// the same memory at several addresses.
class OverlapTracker {
 public:
  // Returns how many of the operations just before `sequence` it may run beside. They neither write
  // what it uses, nor use what it writes. Those up to `completed` are over.
  uint16_t Add(const LocalOp& op, uint64_t sequence, uint64_t completed);

 private:
  struct Footprint {
    uint64_t sequence = 0;
    std::vector<Range> read;  // Both are sorted by their beginnings.
    std::vector<Range> written;
  };

  std::deque<Footprint> recent_;
};

}  // namespace gradbus::client
