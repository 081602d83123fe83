#pragma once

#include <optional>
#include <string>

#include "base/rank_port.h"

namespace gradbus::queue {

// If two ranks asked for different things, says how, naming both ranks and both values.
// Allocates only then.
std::optional<std::string> FindMismatch(int rank_a, const Request& a, int rank_b, const Request& b);

}  // namespace gradbus::queue
