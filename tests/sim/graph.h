#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "tests/sim/sim.h"

// A graph runs its nodes one after the other, in the order of their capture.
struct CUgraph_st {  // NOLINT(readability-identifier-naming): cuda.h names it.
  uint64_t id = 0;
  std::vector<std::function<CUresult(CUstream)>> nodes;  // Each queues its work at a launch.
  std::vector<std::shared_ptr<void>> user_objects;
};
