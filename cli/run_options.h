#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"

namespace gradbus::cli {

// The flags of `gradbus run`.
struct RunOptions {
  std::vector<std::string> command;
  int ranks = 0;  // On this node.
  int nodes = 1;
  int node_rank = 0;
  std::string master_address;  // Empty if the flag is not given.
  uint16_t master_port = 0;    // 0 if the flag is not given.
  std::string run_id;          // Empty if the flag is not given.
  bool redirect = true;
  Milliseconds grace_period{30'000};
  std::optional<std::string> socket;
  int max_restarts = 0;  // In the whole job.
  int spares = 0;        // On this node.
  int min_ranks = 0;     // 0 if the job must keep all its ranks.

  // Whether the job goes on when a rank fails.
  bool recovers() const { return max_restarts != 0 || min_ranks != 0; }
};

// Checks the flags against each other, and fills in those that variables stand in for. Throws a
// Failure for bad input.
RunOptions CompleteRunOptions(RunOptions options);

}  // namespace gradbus::cli
