#include "cli/recovery/hang_detector.h"

#include <algorithm>

namespace gradbus::cli {
namespace {

// How long a running rank has to react, since its own wait may have ended only just now.
constexpr std::chrono::seconds kTimeToReact{1};

}  // namespace

RankSet HangDetector::Update(std::span<const RankReport> reports, const RecoveryPolicy& policy,
                             Time now) {
  RankSet timed_out;
  uint32_t live_generation = 0;
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    const shm::ProcessReport& groups = reports[rank].groups;
    History& history = histories_[rank];
    if (history.restarts != reports[rank].restarts) history = {reports[rank].restarts};
    history.has_joined |= groups.generation != 0;
    timed_out[rank] = reports[rank].join_timed_out;
    if (groups.in_live_group) live_generation = std::max(live_generation, groups.generation);
  }

  RankSet hung;
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    const RankReport& report = reports[rank];
    const shm::ProcessReport& groups = report.groups;
    History& history = histories_[rank];
    const bool waits = groups.waiting && !report.stopped;
    // A replacement that is running may merely be slow to start.
    history.missed_join |= timed_out.any() && (history.has_joined || report.stopped);
    history.missed_join &= policy.recovering() && !waits && !timed_out[rank];
    const bool left_behind = policy.shrinks() && !groups.in_live_group && groups.generation != 0 &&
                             groups.generation < live_generation;
    const bool overdue = report.phase == RankReport::Phase::kRunning && !waits &&
                         (groups.late || history.missed_join || left_behind);
    history.overdue_since = overdue ? std::min(history.overdue_since, now) : kNever;
    hung[rank] = overdue && (report.stopped || now - history.overdue_since >= kTimeToReact);
  }
  return hung;
}

}  // namespace gradbus::cli
