#include "cli/recovery/daemon_watch.h"

#include <algorithm>
#include <csignal>
#include <random>
#include <utility>

#include "cli/process_exit.h"
#include "client/client.h"
#include "client/process_info.h"
#include "client/ticket.h"

namespace gradbus::cli {
namespace {

// Counting checks rather than time spares a daemon that is suspended together with this process.
constexpr int kMaxStoppedChecks = 4;

// The daemon may be in another PID namespace, where its pid means another process.
bool IsPrivateDaemon(pid_t pid, const std::string& socket) {
  const std::vector<std::string> words = client::CommandLineOf(pid);
  return std::ranges::count(words, "--private") != 0 &&
         std::ranges::count(words, "--socket=" + socket) != 0;
}

}  // namespace

DaemonWatch::DaemonWatch(const JobSetup& job) : job_(job) {
  const uint64_t address = job.client.get()->connection()->daemon().address;
  request_.secret = decltype(request_.secret)::Of(client::ReadTicket(job.ticket, address).secret);
  std::random_device random;
  request_.launcher = std::uniform_int_distribution<uint64_t>(1)(random);
  Ask();
}

shm::JobReport DaemonWatch::Ask() {
  job_.client.get()->Reconnect();
  const auto connection = job_.client.get()->connection();
  const auto report = connection->Call(request_, connection->timeout()).As<shm::JobReport>();
  if (connection == connection_) return report;
  private_pid_ = IsPrivateDaemon(report.daemon_pid, connection->path()) ? report.daemon_pid : 0;
  if (std::exchange(connection_, connection)) {
    ++losses_;
    Say(fmt::format("the daemon was lost; going on with a new one (pid {})", report.daemon_pid));
  }
  return report;
}

void DaemonWatch::Fill(std::span<RankReport> reports) {
  try {
    const shm::JobReport job = Ask();
    for (size_t index = 0; index < reports.size(); ++index) {
      const shm::ProcessReport& process = job.processes.at(index);
      const uint8_t earlier = std::exchange(join_timeouts_.at(index), process.join_timeouts);
      if (process.restarts != reports[index].restarts) continue;
      reports[index].groups = process;
      // A new process or a new daemon counts from 0 again.
      reports[index].join_timed_out =
          process.join_timeouts != 0 && process.join_timeouts != earlier;
    }
  } catch (const Error&) {
    // The next call connects again. Meanwhile the ranks' own timeouts apply.
    if (connection_->frozen()) KillPrivateDaemon();
  }
  for (RankReport& report : reports) report.daemon_losses = losses_;
}

void DaemonWatch::KillIfStopped() {
  const Time now = Clock::now();
  if (now < next_check_) return;
  next_check_ = now + kCheckInterval;
  const pid_t pid = private_pid_;
  stopped_checks_ = pid != 0 && client::IsStopped(pid) ? stopped_checks_ + 1 : 0;
  if (stopped_checks_ > kMaxStoppedChecks) KillPrivateDaemon();
}

void DaemonWatch::KillPrivateDaemon() {
  const pid_t pid = private_pid_.exchange(0);
  if (pid == 0 || !IsPrivateDaemon(pid, job_.client.get()->connection()->path())) return;
  Say(fmt::format("the private daemon (pid {}) has frozen; killing it", pid));
  kill(pid, SIGKILL);
}

}  // namespace gradbus::cli
