#pragma once

#include <span>
#include <vector>

#include "base/clock.h"
#include "base/ranks.h"
#include "cli/recovery/policy.h"

namespace gradbus::cli {

// Finds the ranks that hang. It sets no deadline of its own, and acts only on those of the job's
// groups. A rank that is late only because it waits for another does not count.
class HangDetector {
 public:
  explicit HangDetector(int world_size) : histories_(world_size) {}

  // Takes the latest report of each rank, and returns those that should be killed.
  RankSet Update(std::span<const RankReport> reports, const RecoveryPolicy& policy, Time now);

 private:
  struct History {
    uint32_t restarts = 0;
    bool has_joined = false;
    bool missed_join = false;  // The others have timed out joining, and it has not come since.
    Time overdue_since = kNever;
  };

  std::vector<History> histories_;
};

}  // namespace gradbus::cli
