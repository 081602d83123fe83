#include "cli/recovery/monitor.h"

#include <algorithm>
#include <utility>

#include "cli/rank_processes.h"
#include "client/background_thread.h"
#include "client/process_info.h"

namespace gradbus::cli {
namespace {

constexpr Milliseconds kUpdateInterval{100};

}  // namespace

Monitor::Monitor(JobSetup& job, const RunOptions& options, DaemonWatch& daemon,
                 std::vector<RankReport> reports)
    : job_(job),
      daemon_(daemon),
      launchers_(std::exchange(job.launchers, std::nullopt)),
      policy_(job.world_size, options.max_restarts, options.min_ranks),
      hangs_(job.world_size),
      reports_(std::move(reports)),
      decision_{policy_, {}},
      thread_(
          client::StartBackgroundThread("gradbus-monitor", std::bind_front(&Monitor::Run, this))) {}

void Monitor::Report(std::vector<RankReport> reports) {
  const std::scoped_lock lock(mutex_);
  reports_ = std::move(reports);
  has_news_ = true;
  changed_.notify_all();
}

Monitor::Decision Monitor::decision() const {
  const std::scoped_lock lock(mutex_);
  return decision_;
}

bool Monitor::AwaitEnd(Milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout, [this] { return ended_; });
}

void Monitor::Run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!ended_ && !stop.stop_requested()) {
    changed_.wait_for(lock, kUpdateInterval, [this] { return has_news_; });
    has_news_ = false;
    std::vector<RankReport> own = reports_;
    lock.unlock();
    const bool goes_on = Update(std::move(own));
    lock.lock();
    ended_ = !goes_on;
    RankProcesses::Wake();
  }
  changed_.notify_all();
}

bool Monitor::Update(std::vector<RankReport> own) {
  const bool interrupted = own[0].phase == RankReport::Phase::kInterrupted;
  if (!interrupted) daemon_.Fill(own);
  for (RankReport& report : own)
    report.stopped = report.phase == RankReport::Phase::kRunning && client::IsStopped(report.pid);
  std::vector<RankReport> all(job_.world_size);
  std::ranges::copy(own, all.begin() + job_.first_rank);
  launchers_.Exchange(all, policy_);
  if (interrupted) return false;

  for (const std::string& message : policy_.Update(all)) Say(message);
  Decision decision = {policy_, {}};
  for (const int rank : Members(hangs_.Update(all, policy_, Clock::now())))
    decision.hung.push_back({rank, all[rank].pid});
  const std::scoped_lock lock(mutex_);
  decision_ = std::move(decision);
  return !policy_.over();
}

}  // namespace gradbus::cli
