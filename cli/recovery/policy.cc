#include "cli/recovery/policy.h"

#include <algorithm>
#include <csignal>
#include <numeric>
#include <utility>

#include "cli/exit_code.h"
#include "cli/process_exit.h"

namespace gradbus::cli {
namespace {

using Phase = RankReport::Phase;
using State = RecoveryPolicy::Rank::State;

// How often a rank may be started again for free after each failure that was not its own request.
constexpr uint8_t kMaxUncountedRestarts = 5;

// Whether something else has ended the process. A shell around the rank turns the signal into a
// code.
bool WasKilled(const RankReport& report) {
  const int signal = ExitCodeOf(report.status) - kSignalBase;
  return report.hung || signal == SIGKILL || signal == SIGTERM || signal == SIGINT ||
         signal == SIGHUP;
}

}  // namespace

RecoveryPolicy::Messages RecoveryPolicy::Update(std::span<const RankReport> reports) {
  Messages messages;
  ++updates_;
  EndRecoveryIfDone(reports);
  NoteGroupFailures(reports);

  // Errors that follow from a failure must not be taken for its cause.
  std::vector<int> order(world_size_);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int rank) {
    const RankReport& report = reports[rank];
    return std::pair(report.phase == Phase::kExited && !WasKilled(report), report.exit_time);
  });
  const auto before = ranks_;
  for (const int rank : order) {
    const RankReport& report = reports[rank];
    if (over() || ranks_.at(rank).state != State::kActive) continue;
    if (report.phase == Phase::kAbsent || report.phase == Phase::kInterrupted) {
      OnLauncherGone(rank, report, messages);
      continue;
    }
    if (report.phase == Phase::kExited && IsCurrent(rank, report) && !restarting_all_)
      OnExit(rank, report, messages);
  }
  if (!over()) EndIfWaitingForFinishedRank(reports, messages);
  if (!over() && restarting_all_) RestartAllIfGone(reports);
  for (const int rank : order) {
    if (ranks_.at(rank).restarts != before.at(rank).restarts)
      ranks_.at(rank).failures_at_start = failures_;
  }
  return messages;
}

int RecoveryPolicy::Count(State state) const {
  return static_cast<int>(
      std::ranges::count(std::span(ranks_).first(world_size_), state, &Rank::state));
}

bool RecoveryPolicy::IsCurrent(int rank, const RankReport& report) const {
  return report.restarts == ranks_.at(rank).restarts;
}

void RecoveryPolicy::EndRecoveryIfDone(std::span<const RankReport> reports) {
  int ready = 0;
  for (int rank = 0; rank < world_size_; ++rank) {
    const RankReport& report = reports[rank];
    if (ranks_.at(rank).state == State::kActive && report.phase == Phase::kRunning &&
        IsCurrent(rank, report) && report.groups.in_live_group && !report.groups.joining) {
      ++ready;
    }
  }
  if (restarting_all_ || ready < (shrinks() ? min_ranks_ : Count(State::kActive))) return;
  recovering_ = false;
  first_code_ = 0;
}

void RecoveryPolicy::NoteGroupFailures(std::span<const RankReport> reports) {
  for (int index = 0; index < world_size_; ++index) {
    const RankReport& report = reports[index];
    Rank& rank = ranks_.at(index);
    if (report.daemon_losses > rank.daemon_losses) {
      rank.daemon_losses = report.daemon_losses;
      NoteFailure(0);
      for (Rank& each : ranks_) each.uncounted_restarts = 0;
    }
    // A rank that hangs has failed a replacement's join too, and has yet to be killed.
    if (report.join_timed_out) ++failures_;
  }
}

void RecoveryPolicy::EndIfWaitingForFinishedRank(std::span<const RankReport> reports,
                                                 Messages& messages) {
  const Rank* const finished = std::ranges::find(ranks_, State::kFinished, &Rank::state);
  if (shrinks() || finished == ranks_.end()) return;
  const auto waiting = std::ranges::find_if(reports, [&](const RankReport& report) {
    return report.phase == Phase::kRunning &&
           (report.groups.rejoining || (recovering_ && report.groups.joining));
  });
  if (waiting == reports.end()) return;
  messages.push_back(fmt::format("rank {} waits to form a group, but rank {} has finished",
                                 waiting - reports.begin(), finished - ranks_.begin()) +
                     End(first_code_ != 0 ? first_code_ : kNoAnswer, ""));
}

void RecoveryPolicy::RestartAllIfGone(std::span<const RankReport> reports) {
  for (int rank = 0; rank < world_size_; ++rank) {
    if (reports[rank].phase != Phase::kExited || !IsCurrent(rank, reports[rank])) return;
  }
  restarting_all_ = false;
  ++full_restarts_;
  for (Rank& rank : std::span(ranks_).first(world_size_)) {
    ++rank.restarts;
    rank.replacement = false;
  }
}

void RecoveryPolicy::OnLauncherGone(int rank, const RankReport& report, Messages& messages) {
  const bool lost = report.phase == Phase::kAbsent;
  const int code = lost ? kNoAnswer : report.status;
  messages.push_back(fmt::format("the launcher of rank {} {}{}", rank,
                                 lost ? "is lost" : "was told to end",
                                 shrinks() ? Drop(rank, code) : End(code, "")));
}

void RecoveryPolicy::OnExit(int rank, const RankReport& report, Messages& messages) {
  const int code = ExitCodeOf(report.status);
  if (code == 0) {
    ranks_.at(rank).state = State::kFinished;
    return;
  }
  std::string outcome;
  if (WasKilled(report)) {
    ranks_.at(rank).after_own_error = false;
    outcome = shrinks() ? Drop(rank, code) : RestartCounted(rank, code);
  } else if (!shrinks() && (code == kExitRestartRank || code == kExitRestartAll)) {
    outcome = OnRestartRequest(rank, code);
  } else {
    outcome = OnOwnError(rank, report);
  }
  messages.push_back(
      (report.hung
           ? fmt::format("rank {} (pid {}) missed its deadline and was killed", rank, report.pid)
           : Describe({rank, report.pid, report.status})) +
      outcome);
}

std::string RecoveryPolicy::OnOwnError(int rank, const RankReport& report) {
  const int code = ExitCodeOf(report.status);
  Rank& failed = ranks_.at(rank);
  if (recovering_) {
    // A new process cannot recover from another rank's failure until it has finished starting.
    if (failed.restarts != 0 && failed.failures_at_start != failures_ &&
        failed.uncounted_restarts < kMaxUncountedRestarts) {
      return OnRestartRequest(rank, kExitRestartRank);
    }
    return End(first_code_ != 0 ? first_code_ : code,
               " before the job had recovered from an earlier failure");
  }
  if (world_size_ == 1) return End(code, "");
  if (std::exchange(failed.after_own_error, true) && report.short_lived)
    return End(code, " soon after it had replaced a process that failed too");
  return shrinks() ? Drop(rank, code) : RestartCounted(rank, code);
}

std::string RecoveryPolicy::OnRestartRequest(int rank, int code) {
  const bool all = code == kExitRestartAll;
  if (all && Count(State::kFinished) != 0)
    return End(first_code_ != 0 ? first_code_ : code,
               " to restart all ranks, but one has finished");
  Rank& asking = ranks_.at(rank);
  const bool counts = asking.uncounted_restarts == kMaxUncountedRestarts;
  if (counts && counted_restarts_ == max_restarts_) return End(code, ", and keeps doing so");
  counts ? ++counted_restarts_ : ++asking.uncounted_restarts;
  NoteFailure(0);
  if (all) {
    restarting_all_ = true;
    return "; starting all ranks again";
  }
  Restart(rank);
  return "; starting it again";
}

std::string RecoveryPolicy::Drop(int rank, int code) {
  const int left = world_size_ - Count(State::kDropped) - 1;
  if (left < min_ranks_)
    return End(code, fmt::format(", which leaves fewer ranks than --min-ranks {}", min_ranks_));
  ranks_.at(rank).state = State::kDropped;
  NoteFailure(code);
  return fmt::format("; going on with {} of {} ranks", left, world_size_);
}

std::string RecoveryPolicy::RestartCounted(int rank, int code) {
  if (counted_restarts_ == max_restarts_)
    return End(code, fmt::format(", and --max-restarts {} is used up", max_restarts_));
  NoteFailure(code);
  for (Rank& each : ranks_) each.uncounted_restarts = 0;
  Restart(rank);
  return fmt::format("; replacing it (restart {} of {})", ++counted_restarts_, max_restarts_);
}

std::string RecoveryPolicy::End(int code, const std::string& reason) {
  exit_code_ = code;
  return reason + "; ending the job";
}

void RecoveryPolicy::Restart(int rank) {
  ++ranks_.at(rank).restarts;
  ranks_.at(rank).replacement = world_size_ > 1;
}

void RecoveryPolicy::NoteFailure(int code) {
  ++failures_;
  recovering_ = true;
  if (first_code_ == 0) first_code_ = code;
}

}  // namespace gradbus::cli
