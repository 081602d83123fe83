#include "cli/recovery/supervisor.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "cli/process_tree.h"
#include "cli/rank_processes.h"
#include "cli/recovery/monitor.h"
#include "cli/recovery/spares.h"

namespace gradbus::cli {
namespace {

// A replacement that fails sooner than this is taken to have met the same error again.
constexpr std::chrono::seconds kShortLife{60};
// Used spares are replaced only this long after a recovery, whose first steps they would slow.
constexpr std::chrono::seconds kReplenishDelay{5};
// They wait no longer than this for a recovery to end.
constexpr std::chrono::seconds kMaxReplenishDelay{30};
// How long a launcher that is told to end tries to tell the other nodes.
constexpr std::chrono::seconds kFarewellTimeout{2};

// Carries out the monitor's decisions on this node's processes. Only the main thread calls it.
class Supervisor {
 public:
  Supervisor(JobSetup& job, const RunOptions& options)
      : job_(job),
        options_(options),
        daemon_(job),
        processes_(options.grace_period, std::bind_front(&Supervisor::OnExit, this)),
        spares_(processes_, options.command, options.spares),
        reports_(options.ranks),
        ranks_(options.ranks) {}

  int Run() {
    const RecoveryPolicy initial(job_.world_size, options_.max_restarts, options_.min_ranks);
    for (int local_rank = 0; local_rank < options_.ranks; ++local_rank) Start(local_rank, initial);
    Monitor monitor(job_, options_, daemon_, reports_);
    for (bool over = false; !(processes_.done() && (over || processes_.ending()));) {
      processes_.Wait(Clock::now() + DaemonWatch::kCheckInterval);
      if (!processes_.ending()) {
        daemon_.KillIfStopped();
        const Monitor::Decision decision = monitor.decision();
        over = decision.policy.over();
        Apply(decision);
      } else if (!over && reports_[0].phase != RankReport::Phase::kInterrupted) {
        for (RankReport& report : reports_)
          report = {.phase = RankReport::Phase::kInterrupted, .status = processes_.exit_code()};
        has_news_ = true;
      }
      if (std::exchange(has_news_, false)) monitor.Report(reports_);
    }
    // A daemon or a launcher that does not answer must not keep this process.
    if (!monitor.AwaitEnd(kFarewellTimeout)) std::_Exit(processes_.exit_code());
    return processes_.exit_code();
  }

 private:
  struct LocalRank {
    Time started;
    bool exit_reported = false;  // To the daemon.
  };

  void Start(int local_rank, const RecoveryPolicy& policy) {
    const int rank = job_.first_rank + local_rank;
    const uint32_t restarts = policy.rank(rank).restarts;
    Variables variables = RankVariables(job_, rank);
    variables.insert({
        {"GRADBUS_PROCESS_ID",
         fmt::format("{:x}.{}.{}", daemon_.launcher_id(), local_rank, restarts)},
        {"GRADBUS_RESTART_COUNT", std::to_string(restarts)},
        {"GRADBUS_REPLACEMENT", policy.rank(rank).replacement ? "1" : "0"},
        {"TORCHELASTIC_RESTART_COUNT", std::to_string(policy.full_restarts())},
    });
    const std::optional<pid_t> spare = spares_.Take(variables);
    const pid_t pid = spare ? *spare : processes_.Spawn(options_.command, variables);
    processes_.Add(rank, pid);
    reports_[local_rank] = {.phase = RankReport::Phase::kRunning, .restarts = restarts, .pid = pid};
    ranks_[local_rank].started = last_start_ = Clock::now();
    has_news_ = true;
  }

  void OnExit(const ProcessExit& exit) {
    if (processes_.ending()) return;
    // The signal was meant for the whole job, as after a hangup.
    if (processes_.has_forwarded(ExitCodeOf(exit.status) - kSignalBase)) {
      Say(Describe(exit) + "; ending the job");
      return processes_.End(ExitCodeOf(exit.status));
    }
    const int local_rank = exit.rank - job_.first_rank;
    RankReport& report = reports_[local_rank];
    report.phase = RankReport::Phase::kExited;
    report.status = exit.status;
    report.short_lived = Clock::now() - ranks_[local_rank].started < kShortLife;
    report.exit_time = std::chrono::system_clock::now().time_since_epoch().count();
    has_news_ = true;
  }

  void Apply(const Monitor::Decision& decision) {
    const RecoveryPolicy& policy = decision.policy;
    if (policy.exit_code() != 0) return processes_.End(policy.exit_code());
    if (policy.over()) return;
    for (int local_rank = 0; local_rank < options_.ranks; ++local_rank) {
      const int rank = job_.first_rank + local_rank;
      RankReport& report = reports_[local_rank];
      if (policy.rank(rank).restarts != report.restarts) Start(local_rank, policy);
      if (policy.rank(rank).state != RecoveryPolicy::Rank::State::kActive &&
          !std::exchange(ranks_[local_rank].exit_reported, true)) {
        ReportExit(job_, rank);
      }
      const bool hung = std::ranges::any_of(decision.hung, [&](const ProcessExit& each) {
        return each.rank == rank && each.pid == report.pid;
      });
      if (report.phase == RankReport::Phase::kRunning && (hung || policy.restarting_all())) {
        report.hung = hung;
        KillProcessTree(report.pid);
      }
    }
    const Time now = Clock::now();
    if (policy.recovering() && now - last_start_ < kMaxReplenishDelay)
      replenish_time_ = now + kReplenishDelay;
    if (now >= replenish_time_) spares_.Replenish();
  }

  JobSetup& job_;
  const RunOptions& options_;
  DaemonWatch daemon_;
  RankProcesses processes_;
  Spares spares_;
  std::vector<RankReport> reports_;  // By local rank, as is the next.
  std::vector<LocalRank> ranks_;
  bool has_news_ = false;  // For the monitor.
  Time last_start_;
  Time replenish_time_;
};

}  // namespace

int SuperviseWithRecovery(JobSetup& job, const RunOptions& options) {
  return Supervisor(job, options).Run();
}

}  // namespace gradbus::cli
