// One tensor of a random operation, which every rank draws alike from the seed they share.
#pragma once

#include <vector>

#include "gradbus.h"
#include "tests/support/reference.h"

namespace gradbus::test {

// One rank's part of one side of a tensor.
struct RankPart {
  Range elements;  // In the full tensor.
  Bytes before;
  Bytes after;
};

struct RandomCase {
  gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
  // By rank.
  std::vector<RankPart> inputs;
  std::vector<RankPart> accumulators;
  std::vector<RankPart> outputs;
  OpStats stats;
};

// With `exact_sums`, floating-point sums get values for which no order or rounding matters.
// `nodes` has each rank's.
RandomCase DrawRandomCase(const OpSpec& spec, int root, const std::vector<int>& nodes,
                          bool exact_sums, Random& random);

}  // namespace gradbus::test
