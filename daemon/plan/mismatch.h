#pragma once

#include "base/rank_endpoint.h"

namespace gradbus::plan {

// If two ranks asked for different things, throws kMismatch, naming both ranks and both values.
// Allocates only then.
void CheckMatch(int rank_a, const Request& a, int rank_b, const Request& b);

}  // namespace gradbus::plan
