#pragma once

#include "plan/request.h"

namespace gradbus::plan {

// If two ranks asked for different things, throws kMismatch, naming both ranks and both values.
// It allocates only in that case.
void CheckMatch(int rank_a, const Request& a, int rank_b, const Request& b);

}  // namespace gradbus::plan
