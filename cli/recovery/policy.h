#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/limits.h"
#include "cli/recovery/rank_report.h"

namespace gradbus::cli {

// With these exit codes a rank asks to be started again, alone or together with all others.
inline constexpr int kExitRestartRank = 75;
inline constexpr int kExitRestartAll = 76;

// Decides which ranks are started again or dropped, and when the job ends.
//
// It does no I/O and reads no clock. Every node's launcher gives its own copy the same reports, so
// they all decide the same. It is plain data, so that one copy can replace another.
class RecoveryPolicy {
 public:
  struct Rank {
    enum class State : uint8_t { kActive, kFinished, kDropped };

    State state = State::kActive;
    uint32_t restarts = 0;     // The launcher starts a process whenever this grows.
    bool replacement = false;  // That process is started without the other ranks.
    bool after_own_error = false;
    uint8_t uncounted_restarts = 0;
    uint32_t failures_at_start = 0;
    uint32_t daemon_losses = 0;
  };
  using Messages = std::vector<std::string>;

  // One of `max_restarts` and `min_ranks` is 0.
  RecoveryPolicy(int world_size, int max_restarts, int min_ranks)
      : world_size_(world_size), max_restarts_(max_restarts), min_ranks_(min_ranks) {}

  // Takes the latest report of each rank, and returns what to tell the user.
  Messages Update(std::span<const RankReport> reports);

  uint64_t updates() const { return updates_; }
  const Rank& rank(int rank) const { return ranks_.at(rank); }
  bool shrinks() const { return min_ranks_ != 0; }
  // Whether the ranks have yet to form their groups again after a failure.
  bool recovering() const { return recovering_; }
  // Whether all ranks must be killed. They start again once none is left.
  bool restarting_all() const { return restarting_all_; }
  uint32_t full_restarts() const { return full_restarts_; }
  bool over() const { return exit_code_ != 0 || Count(Rank::State::kActive) == 0; }
  int exit_code() const { return exit_code_; }

 private:
  int Count(Rank::State state) const;
  // Whether the report is about the process that the rank has now.
  bool IsCurrent(int rank, const RankReport& report) const;
  void EndRecoveryIfDone(std::span<const RankReport> reports);
  void NoteGroupFailures(std::span<const RankReport> reports);
  void EndIfWaitingForFinishedRank(std::span<const RankReport> reports, Messages& messages);
  void RestartAllIfGone(std::span<const RankReport> reports);

  void OnLauncherGone(int rank, const RankReport& report, Messages& messages);
  void OnExit(int rank, const RankReport& report, Messages& messages);
  // These return how the message about the failure continues.
  std::string OnOwnError(int rank, const RankReport& report);
  std::string OnRestartRequest(int rank, int code);
  std::string Drop(int rank, int code);
  std::string RestartCounted(int rank, int code);
  std::string End(int code, const std::string& reason);

  void Restart(int rank);
  void NoteFailure(int code);

  int world_size_;
  int max_restarts_;
  int min_ranks_;
  std::array<Rank, kMaxWorldSize> ranks_{};
  uint64_t updates_ = 0;
  int counted_restarts_ = 0;
  uint32_t full_restarts_ = 0;
  uint32_t failures_ = 0;  // Of ranks, daemons and joins.
  bool recovering_ = false;
  bool restarting_all_ = false;
  int first_code_ = 0;  // Of the first rank to fail in this recovery, if any.
  int exit_code_ = 0;
};

}  // namespace gradbus::cli
