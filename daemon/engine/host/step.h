#pragma once

#include <cstdint>
#include <span>

#include "base/rank_endpoint.h"
#include "daemon/plan/plan.h"

namespace gradbus::engine {

// Runs `positions`, which lie in `step`, on the memory of `ranks`. Others may run at the same time.
OpStats RunStep(const plan::Plan& plan, std::span<const Request* const> ranks, uint64_t step,
                Range positions);

}  // namespace gradbus::engine
