#pragma once

#include <cstdint>

namespace gradbus::scale {

struct ScheduleOutcome {
  int generations = 0;  // Those that have finished an operation.
  int finished = 0;     // Processes that have run all their operations in one generation.
};

// Runs a job whose processes shrink their group after every failure, while nodes and ranks crash,
// stall and are cut off as the seed decides. Throws std::logic_error if a result is wrong, a
// process or a daemon hangs, or two generations that have each finished an operation both have a
// process that the other lacks.
ScheduleOutcome RunFaultSchedule(uint64_t seed, int nodes);

// Returns the number of nodes for a seed. Most jobs are small, and every 16th has three levels of
// relays.
int NodesOfSchedule(uint64_t seed);

}  // namespace gradbus::scale
