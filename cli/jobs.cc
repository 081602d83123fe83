// The commands that make one call about the daemon or its jobs.

#include <thread>

#include "base/version.h"
#include "cli/control_client.h"
#include "cli/find_daemon.h"
#include "cli/text.h"
#include "config/json.h"

namespace gradbus::cli {
namespace {

constexpr Milliseconds kDrainPoll{100};

// Calls `report` for each of the user's daemons. One that fails does not hide the others.
ExitCode ForEachDaemon(const CommonOptions& common,
                       const std::function<void(const CommonOptions&, bool several)>& report) {
  const std::vector<CommonOptions> daemons = FindDaemons(common);
  if (daemons.size() == 1) {
    report(daemons[0], false);
    return kDone;
  }
  ExitCode code = kDone;
  for (const CommonOptions& daemon : daemons) {
    if (&daemon != daemons.data()) fmt::print("\n");
    try {
      report(daemon, true);
    } catch (const std::exception& error) {
      fmt::println(stderr, "gradbus: {}", error.what());
      code = kNoAnswer;
    }
  }
  return code;
}

void PrintStatus(const CommonOptions& common, bool ready) {
  ControlClient daemon(common);
  const v1::GetStatusResponse status = daemon.GetStatus();
  if (ready && status.daemon().draining()) throw Failure(kUnhealthy, "the daemon is draining");
  if (const std::string& stuck = status.daemon().stuck_call(); ready && !stuck.empty()) {
    throw Failure(kUnhealthy, stuck);
  }
  if (!ready)
    fmt::print("{}", common.json ? JsonText(status) : StatusText(status, daemon.endpoint()));
}

v1::DiagnoseResponse Diagnose(const CommonOptions& common, const std::string& job) {
  v1::DiagnoseRequest request;
  request.set_job(Utf8(job, "job"));
  request.set_history(common.json);
  return ControlClient(common).Call(&Stub::Diagnose, request);
}

}  // namespace

ExitCode Status(const CommonOptions& common, bool ready) {
  return ForEachDaemon(common.json || ready ? ChooseDaemon(common) : common,
                       [ready](const CommonOptions& daemon, bool) { PrintStatus(daemon, ready); });
}

ExitCode Why(const CommonOptions& common, const std::string& job) {
  bool found = job.empty();
  bool stalled = false;
  const auto report = [&](const CommonOptions& daemon, bool several) {
    const v1::DiagnoseResponse diagnosis = Diagnose(daemon, job);
    if (!job.empty() && diagnosis.groups().empty()) return;
    found = true;
    stalled |= HasStall(diagnosis);
    if (several) fmt::println("gradbusd at {:?}:", daemon.socket.value_or(""));
    fmt::print("{}", common.json ? JsonText(diagnosis) : WhyText(diagnosis));
  };
  const ExitCode code = ForEachDaemon(common.json ? ChooseDaemon(common, job) : common, report);
  if (stalled) return kUnhealthy;
  if (found || code != kDone) return code;
  throw Failure(kNoSuchJob,
                fmt::format("no job has the name or number {:?}; gradbus status lists them", job));
}

ExitCode Abort(const CommonOptions& common, const std::string& job, const std::string& group,
               const std::string& reason) {
  v1::AbortRequest request;
  request.set_job(Utf8(job, "job"));
  request.set_group(Utf8(group, "group"));
  request.set_reason(Utf8(reason, "reason"));
  const v1::AbortResponse done =
      ControlClient(ChooseDaemon(common, job)).Call(&Stub::Abort, request);
  if (common.json) {
    fmt::print("{}", JsonText(done));
  } else {
    fmt::println("job {} {:?}: {}", done.job_id(), done.job_name(),
                 done.groups().empty() ? "it had failed already"
                                       : "aborted " + Counted(done.groups_size(), "group"));
  }
  return kDone;
}

ExitCode Drain(const CommonOptions& common, bool undo, std::optional<Milliseconds> timeout) {
  ControlClient daemon(common);
  v1::DrainRequest request;
  request.set_undo(undo);
  v1::DrainResponse state = daemon.Call(&Stub::Drain, request);
  const Time deadline = timeout ? Clock::now() + *timeout : kNever;
  const auto waiting = [&] { return !undo && !state.idle() && Clock::now() < deadline; };
  if (waiting()) fmt::println(stderr, "No new job may start. Waiting for the running ones to end.");
  while (waiting()) {
    std::this_thread::sleep_for(kDrainPoll);
    const v1::Daemon now = daemon.GetStatus().daemon();
    if (!now.draining()) throw Failure(kUnhealthy, "somebody has undone the drain");
    state.set_idle(now.idle());
  }
  if (common.json) fmt::print("{}", JsonText(state));
  if (!undo && !state.idle()) {
    throw Failure(kUnhealthy,
                  "jobs are still running, and no new one may start; wait, end them with gradbus "
                  "abort, or run gradbus drain --undo");
  }
  if (!common.json) fmt::println("{}", undo ? "Jobs may start." : "Drained: no job is left.");
  return kDone;
}

ExitCode Version(const CommonOptions& common) {
  std::optional<std::string> running;
  try {
    running = ControlClient(common).GetStatus().daemon().version();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the report says so.
  }
  if (common.json) {
    fmt::println(R"({{"gradbus": "{}", "gradbusd": {}}})", kVersion,
                 running ? config::JsonString(*running) : "null");
  } else {
    fmt::println("gradbus {}\ngradbusd {}", kVersion, running.value_or("does not answer"));
  }
  return kDone;
}

std::vector<std::string> JobNumbers(const CommonOptions& common) try {
  const v1::GetStatusResponse status = ControlClient(common, std::chrono::seconds(1)).GetStatus();
  std::vector<std::string> numbers;
  for (const v1::Job& job : status.jobs()) numbers.push_back(std::to_string(job.id()));
  return numbers;
} catch (const std::exception&) {
  return {};
}

}  // namespace gradbus::cli
