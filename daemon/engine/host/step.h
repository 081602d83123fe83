#pragma once

#include <cstdint>

#include "daemon/engine/engine.h"

namespace gradbus::engine {

// Runs the transfers of `positions`, which lie in `step`, on host memory. Other threads may run
// other positions at the same time.
OpStats RunStep(const Work& work, uint64_t step, Range positions);

}  // namespace gradbus::engine
