#include "daemon/control_handler.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "base/printable.h"
#include "daemon/diagnostics/diagnosis.h"
#include "daemon/diagnostics/doctor_checks.h"
#include "daemon/diagnostics/merge_reports.h"
#include "daemon/diagnostics/status_report.h"
#include "daemon/os/log.h"
#include "proto/control.grpc.pb.h"

namespace gradbus {
namespace {

using control::Caller;
using grpc::Status;
using Context = grpc::ServerContext;
using Settings = google::protobuf::RepeatedPtrField<v1::Setting>;

constexpr Milliseconds kTraceInterval{100};

static_assert(static_cast<int>(config::Source::kSet) + 1 == v1::Setting::SET);
static_assert(static_cast<int>(Finding::Verdict::kFailed) == v1::Check::FAILED);

// Ends the call with that status.
[[noreturn]] void Refuse(grpc::StatusCode code, const std::string& message) {
  throw Status(code, message);  // NOLINT(bugprone-std-exception-baseclass): Answer() catches it.
}

void Fill(const std::vector<config::Value>& values, Settings& report) {
  for (const config::Value& value : values) {
    v1::Setting& setting = *report.Add();
    setting.set_key(value.key->name);
    setting.set_value(value.text);
    setting.set_source(static_cast<v1::Setting::Source>(static_cast<int>(value.source) + 1));
    setting.set_live(value.key->applies == config::Key::Applies::kAtOnce);
  }
}

std::string Listed(const std::vector<config::Value>& values) {
  std::vector<std::string> items;
  items.reserve(values.size());
  for (const config::Value& value : values)
    items.push_back(fmt::format("{} {:?}", value.key->name, value.text));
  return items.empty() ? "nothing" : fmt::to_string(fmt::join(items, ", "));
}

void Fill(const Tracer::Batch& batch, Time now, v1::TraceResponse& report) {
  report.set_dropped(batch.dropped);
  for (const Tracer::Event& event : batch.events) {
    v1::TraceEvent& entry = *report.add_events();
    entry.set_job_id(event.job);
    entry.set_job_name(event.job_name);
    entry.set_group(event.group);
    entry.set_generation(event.generation);
    entry.set_error(event.error);
    if (event.error.empty()) {
      FillOperationReport(event.operation, event.world_size, now, *entry.mutable_operation());
    } else {
      entry.mutable_operation()->set_seconds_ago(Seconds(now - event.operation.opened));
    }
  }
}

const queue::JobStatus& FindJob(const std::vector<queue::JobStatus>& jobs,
                                const std::string& wanted) {
  std::vector<uint64_t> namesakes;
  for (const queue::JobStatus& job : jobs) {
    if (wanted == std::to_string(job.id)) return job;
    if (wanted == job.name) namesakes.push_back(job.id);
  }
  if (namesakes.size() == 1) return *std::ranges::find(jobs, namesakes[0], &queue::JobStatus::id);
  if (namesakes.empty()) {
    Refuse(grpc::NOT_FOUND,
           fmt::format("no job has the name or number {:?}; gradbus status lists them", wanted));
  }
  Refuse(grpc::INVALID_ARGUMENT,
         fmt::format("jobs {} are all called {:?}; give one of those numbers",
                     fmt::join(namesakes, ", "), wanted));
}

// Runs `body` and returns the status of the call.
template <class Body>
Status Answer(Body body) try {
  body();
  return Status::OK;
} catch (const Status& refusal) {
  return refusal;
} catch (const std::exception& error) {
  return {grpc::INTERNAL, error.what()};
}

class ControlHandler final : public v1::Control::Service {
 public:
  ControlHandler(const ControlDependencies& dependencies, const Caller& caller)
      : deps_(dependencies), caller_(caller) {}

  Status GetStatus(Context* /*context*/, const v1::GetStatusRequest* /*request*/,
                   v1::GetStatusResponse* report) override {
    return Answer([&] {
      FillStatusReport(Snapshot(queue::Detail::kSummary), *report);
      report->set_administrator(caller_.administrator);
    });
  }

  Status Diagnose(Context* /*context*/, const v1::DiagnoseRequest* request,
                  v1::DiagnoseResponse* report) override {
    return Answer([&] {
      const std::vector<JobReports> jobs = AskOtherNodes();
      const DaemonStatus status = Snapshot(queue::Detail::kHistory);
      FillDiagnosis(status.queue, status.now, *request, *report);
      for (const JobReports& job : jobs) MergeReports(job, *request, *report);
    });
  }

  Status Abort(Context* /*context*/, const v1::AbortRequest* request,
               v1::AbortResponse* report) override {
    return Answer([&] {
      if (request->reason().size() > kMaxNameBytes) {
        Refuse(grpc::INVALID_ARGUMENT, fmt::format("the reason has {} bytes; shorten it to {}",
                                                   request->reason().size(), kMaxNameBytes));
      }
      const DaemonStatus status = Snapshot(queue::Detail::kSummary);
      const queue::JobStatus& job = FindJob(status.queue.jobs, request->job());
      const std::string& group = request->group();
      if (!group.empty() && std::ranges::count(job.groups, group, &queue::GroupStatus::name) == 0) {
        Refuse(grpc::NOT_FOUND,
               fmt::format("job {} has no group {:?}; gradbus status lists them", job.id, group));
      }
      const Error cause(
          ErrorCode::kAborted,
          fmt::format("{} aborted it with gradbus abort on node {:?}{}", caller_.title(),
                      deps_.options.cluster.node_name,
                      request->reason().empty() ? "" : fmt::format(": {:?}", request->reason())));
      std::vector<std::string> aborted;
      OnLoop([&] { aborted = deps_.queue.AbortJob(job.id, group, cause, Clock::now()); });
      report->set_job_id(job.id);
      report->set_job_name(job.name);
      for (const std::string& name : aborted) report->add_groups(name);
    });
  }

  Status Trace(Context* /*context*/, const v1::TraceRequest* request,
               grpc::ServerWriter<v1::TraceResponse>* writer) override {
    return Answer([&] {
      Tracer::Trace* opened = nullptr;
      const Time start = Clock::now();
      OnLoop([&] { opened = deps_.tracer.Open(caller_, request->job()); });
      if (opened == nullptr) {
        Refuse(grpc::RESOURCE_EXHAUSTED, fmt::format("{} has {} traces running; end one",
                                                     caller_.title(), Tracer::kMaxTracesEach));
      }
      const std::shared_ptr<Tracer::Trace> trace(opened, [this](const Tracer::Trace* ended) {
        deps_.loop.Call([&] { deps_.tracer.Close(ended); });
      });
      for (;;) {
        Tracer::Batch batch;
        OnLoop([&] { batch = std::exchange(trace->batch, {}); });
        const Time now = Clock::now();
        v1::TraceResponse report;
        report.set_seconds(Seconds(now - start));
        Fill(batch, now, report);
        if (!writer->Write(report) ||
            (request->seconds() > 0 && report.seconds() >= request->seconds()))
          return;
        std::this_thread::sleep_until(now + kTraceInterval);
      }
    });
  }

  Status Examine(Context* /*context*/, const v1::ExamineRequest* /*request*/,
                 v1::ExamineResponse* report) override {
    return Answer([&] {
      const DaemonStatus status = Snapshot(queue::Detail::kSummary);
      for (const Finding& finding : RunDoctorChecks(deps_.options, status)) {
        v1::Check& check = *report->add_checks();
        check.set_name(finding.name);
        check.set_verdict(static_cast<v1::Check::Verdict>(finding.verdict));
        check.set_finding(finding.text);
        check.set_fix(finding.fix);
      }
    });
  }

  Status GetConfig(Context* /*context*/, const v1::GetConfigRequest* /*request*/,
                   v1::GetConfigResponse* report) override {
    return Answer([&] {
      const config::Store::View view = deps_.store.Get();
      report->set_file(Printable(view.file));
      report->set_reload_error(view.reload_error);
      Fill(view.running, *report->mutable_settings());
      Fill(view.pending, *report->mutable_needs_restart());
    });
  }

  Status Drain(Context* /*context*/, const v1::DrainRequest* request,
               v1::DrainResponse* report) override {
    return Administer([&] {
      bool stopping = false;
      bool idle = false;
      OnLoop([&] {
        stopping = deps_.lifecycle.stop_time() != kNever;
        if (!stopping) deps_.lifecycle.SetDraining(!request->undo(), "asked by " + caller_.title());
        idle = deps_.status(queue::Detail::kSummary).idle;
      });
      if (stopping && request->undo())
        Refuse(grpc::FAILED_PRECONDITION,
               "a signal has told the daemon to exit; start it again then");
      report->set_idle(idle);
    });
  }

  Status SetConfig(Context* /*context*/, const v1::SetConfigRequest* request,
                   v1::ConfigChange* report) override {
    return Administer([&] {
      std::vector<config::Entry> entries;
      for (const v1::Setting& setting : request->settings())
        entries.push_back({setting.key(), setting.value(), "config set"});
      Reconfigure([&](const auto& apply) { return deps_.store.Set(entries, apply); }, *report);
    });
  }

  Status ReloadConfig(Context* /*context*/, const v1::ReloadConfigRequest* /*request*/,
                      v1::ConfigChange* report) override {
    return Administer([&] {
      Reconfigure([&](const auto& apply) { return deps_.store.Reload(apply); }, *report);
    });
  }

 private:
  template <class Body>
  Status Administer(Body body) const {
    if (caller_.administrator) return Answer(body);
    return {grpc::PERMISSION_DENIED,
            caller_.title() +
                " does not administer this daemon; ask root, the daemon's user, or a member of its "
                "admin-group"};
  }

  void OnLoop(const std::function<void()>& task) const {
    if (!deps_.loop.Call(task)) Refuse(grpc::UNAVAILABLE, "the daemon is stopping");
  }

  // Returns the status with only the jobs that the caller may see.
  DaemonStatus Snapshot(queue::Detail detail) const {
    DaemonStatus status;
    OnLoop([&] { status = deps_.status(detail); });
    const auto hidden = [&](const queue::JobStatus& job) { return !caller_.Sees(job.user); };
    std::erase_if(status.queue.jobs, hidden);
    std::erase_if(status.queue.ended, hidden);
    return status;
  }

  std::vector<JobReports> AskOtherNodes() const {
    std::vector<std::future<JobReports>> answers;
    OnLoop([&] {
      for (const auto& [secret, owner] : deps_.cluster.ConnectedJobs()) {
        if (!caller_.administrator && owner != caller_.user) continue;
        const auto promise = std::make_shared<std::promise<JobReports>>();
        answers.push_back(promise->get_future());
        deps_.cluster.CollectDiagnoses(
            secret, [promise, job = deps_.queue.JobId(secret)](std::vector<std::string> reports) {
              promise->set_value({job, std::move(reports)});
            });
      }
    });
    std::vector<JobReports> jobs;
    // The queries end sooner than this, unless the daemon is stopping.
    const Time deadline = Clock::now() + std::chrono::seconds(3);
    for (auto& answer : answers) {
      if (answer.wait_until(deadline) == std::future_status::ready) jobs.push_back(answer.get());
    }
    return jobs;
  }

  void Reconfigure(const std::function<config::Store::Change(const config::Store::Apply&)>& change,
                   v1::ConfigChange& report) const try {
    const config::Store::Change done =
        change([this](const config::Settings& next) { OnLoop([&] { deps_.apply(next); }); });
    Fill(done.applied, *report.mutable_applied());
    Fill(done.pending, *report.mutable_needs_restart());
    Log(done.pending.empty() ? LogLevel::kInfo : LogLevel::kWarning,
        fmt::format("config: applied {}; a restart would apply {}", Listed(done.applied),
                    Listed(done.pending)));
  } catch (const Error& error) {
    std::string line = error.message();
    std::ranges::replace(line, '\n', ' ');
    Log(LogLevel::kError, "config: changed nothing: " + line);
    Refuse(grpc::INVALID_ARGUMENT, error.message());
  }

  const ControlDependencies& deps_;
  const Caller caller_;
};

}  // namespace

std::shared_ptr<grpc::Service> CreateControlHandler(const ControlDependencies& dependencies,
                                                    const Caller& caller) {
  return std::make_shared<ControlHandler>(dependencies, caller);
}

void ReloadConfigFile(const ControlDependencies& dependencies) {
  v1::ConfigChange unread;
  ControlHandler(dependencies, {geteuid(), true}).ReloadConfig(nullptr, nullptr, &unread);
}

}  // namespace gradbus
