#pragma once

#include <cstdint>
#include <span>

#include "base/rank_port.h"
#include "daemon/plan/plan.h"

namespace gradbus::engine {

// Runs one step of `plan` on the memory of `ranks`. Different steps may run at the same time.
OpStats RunStep(const plan::Plan& plan, std::span<const Request* const> ranks, uint64_t step);

}  // namespace gradbus::engine
