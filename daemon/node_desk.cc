#include "daemon/node_desk.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "base/printable.h"
#include "daemon/diagnosis.h"
#include "daemon/examination.h"
#include "daemon/log.h"
#include "daemon/status_report.h"
#include "proto/control.pb.h"

namespace gradbus {
namespace {

using control::Caller;
using control::Refusal;
using enum Refusal::Kind;
using Settings = google::protobuf::RepeatedPtrField<v1::Setting>;

constexpr Milliseconds kTraceInterval{100};

static_assert(static_cast<int>(config::Source::kSet) + 1 == v1::Setting::SET);
static_assert(static_cast<int>(Finding::Verdict::kFailed) == v1::Check::FAILED);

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
      FillOperationReport(event.operation, now, *entry.mutable_operation());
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
    throw Refusal(
        kNoSuchJob,
        fmt::format("no job has the name or number {:?}; gradbus status lists them", wanted));
  }
  throw Refusal(kInvalid, fmt::format("jobs {} are all called {:?}; give one of those numbers",
                                      fmt::join(namesakes, ", "), wanted));
}

}  // namespace

NodeDesk::NodeDesk(Parts parts) : parts_(std::move(parts)) {}

void NodeDesk::OnLoop(const std::function<void()>& task) const {
  if (!parts_.mailbox.Call(task)) throw Refusal(kStopping, "the daemon is stopping");
}

NodeStatus NodeDesk::Snapshot(const Caller& caller, queue::Detail detail) const {
  NodeStatus status;
  OnLoop([&] { status = parts_.status(detail); });
  const auto hidden = [&](const queue::JobStatus& job) { return !caller.Sees(job.user); };
  std::erase_if(status.queue.jobs, hidden);
  std::erase_if(status.queue.ended, hidden);
  return status;
}

void NodeDesk::GetStatus(const Caller& caller, v1::GetStatusResponse& report) {
  FillStatusReport(Snapshot(caller, queue::Detail::kSummary), report);
  report.set_administrator(caller.administrator);
}

void NodeDesk::Diagnose(const Caller& caller, const v1::DiagnoseRequest& request,
                        v1::DiagnoseResponse& report) {
  const std::vector<Testimonies> jobs = AskOtherNodes(caller);
  const NodeStatus status = Snapshot(caller, queue::Detail::kHistory);
  FillDiagnosis(status.queue, status.now, request, report);
  for (const Testimonies& job : jobs) MergeTestimonies(job, request, report);
}

std::vector<Testimonies> NodeDesk::AskOtherNodes(const Caller& caller) const {
  std::vector<std::future<Testimonies>> answers;
  OnLoop([&] {
    parts_.cluster.Ask([&](const std::string& secret) -> std::shared_ptr<cluster::Survey> {
      const std::optional<uint32_t> owner = parts_.gate.OwnerOf(secret);
      if (!caller.administrator && owner != caller.user) return nullptr;
      const auto promise = std::make_shared<std::promise<Testimonies>>();
      answers.push_back(promise->get_future());
      auto survey = std::make_shared<cluster::Survey>(
          [promise, job = parts_.queue.JobId(secret)](cluster::Survey::Reports reports) {
            promise->set_value({job, std::move(reports)});
          });
      parts_.witness.Testify(secret, survey);
      return survey;
    });
  });
  std::vector<Testimonies> jobs;
  // Surveys end sooner, unless the daemon is stopping.
  const Time deadline = Clock::now() + std::chrono::seconds(3);
  for (auto& answer : answers) {
    if (answer.wait_until(deadline) == std::future_status::ready) jobs.push_back(answer.get());
  }
  return jobs;
}

void NodeDesk::Abort(const Caller& caller, const v1::AbortRequest& request,
                     v1::AbortResponse& report) {
  if (request.reason().size() > kMaxNameBytes) {
    throw Refusal(kInvalid, fmt::format("the reason has {} bytes; shorten it to {}",
                                        request.reason().size(), kMaxNameBytes));
  }
  const NodeStatus status = Snapshot(caller, queue::Detail::kSummary);
  const queue::JobStatus& job = FindJob(status.queue.jobs, request.job());
  const std::string& group = request.group();
  if (!group.empty() && std::ranges::count(job.groups, group, &queue::GroupStatus::name) == 0) {
    throw Refusal(kNoSuchJob, fmt::format("job {} has no group {:?}; gradbus status lists them",
                                          job.id, group));
  }
  const Error cause(
      ErrorCode::kAborted,
      fmt::format("{} aborted it with gradbus abort on node {:?}{}", caller.title(),
                  parts_.options.cluster.node_name,
                  request.reason().empty() ? "" : fmt::format(": {:?}", request.reason())));
  std::vector<std::string> aborted;
  OnLoop([&] { aborted = parts_.queue.AbortJob(job.id, group, cause, Clock::now()); });
  report.set_job_id(job.id);
  report.set_job_name(job.name);
  for (const std::string& name : aborted) report.add_groups(name);
}

void NodeDesk::Trace(const Caller& caller, const v1::TraceRequest& request,
                     const std::function<bool(const v1::TraceResponse&)>& send) {
  Tracer::Trace* opened = nullptr;
  const Time start = Clock::now();
  OnLoop([&] { opened = parts_.tracer.Open(caller, request.job()); });
  if (opened == nullptr) {
    throw Refusal(kTooMany, fmt::format("{} has {} traces running; end one", caller.title(),
                                        Tracer::kMaxTracesEach));
  }
  const std::shared_ptr<Tracer::Trace> trace(opened, [this](const Tracer::Trace* ended) {
    parts_.mailbox.Call([&] { parts_.tracer.Close(ended); });
  });
  for (;;) {
    Tracer::Batch batch;
    OnLoop([&] { batch = std::exchange(trace->batch, {}); });
    const Time now = Clock::now();
    v1::TraceResponse report;
    report.set_seconds(Seconds(now - start));
    Fill(batch, now, report);
    if (!send(report) || (request.seconds() > 0 && report.seconds() >= request.seconds())) return;
    std::this_thread::sleep_until(now + kTraceInterval);
  }
}

void NodeDesk::Examine(v1::ExamineResponse& report) {
  const NodeStatus status = Snapshot({}, queue::Detail::kSummary);
  for (const Finding& finding : gradbus::Examine(parts_.options, status)) {
    v1::Check& check = *report.add_checks();
    check.set_name(finding.name);
    check.set_verdict(static_cast<v1::Check::Verdict>(finding.verdict));
    check.set_finding(finding.text);
    check.set_fix(finding.fix);
  }
}

void NodeDesk::Drain(const Caller& caller, const v1::DrainRequest& request,
                     v1::DrainResponse& report) {
  bool stopping = false;
  bool idle = false;
  OnLoop([&] {
    stopping = parts_.lifecycle.stop_time() != kNever;
    if (!stopping) parts_.lifecycle.SetDraining(!request.undo(), "asked by " + caller.title());
    idle = parts_.status(queue::Detail::kSummary).idle;
  });
  if (stopping && request.undo())
    throw Refusal(kTooLate, "a signal has told the daemon to exit; start it again then");
  report.set_idle(idle);
}

void NodeDesk::GetConfig(v1::GetConfigResponse& report) {
  const config::Store::View view = parts_.store.Get();
  report.set_file(Printable(view.file));
  report.set_reload_error(view.reload_error);
  Fill(view.running, *report.mutable_settings());
  Fill(view.pending, *report.mutable_needs_restart());
}

void NodeDesk::SetConfig(const v1::SetConfigRequest& request, v1::ConfigChange& report) {
  std::vector<config::Entry> entries;
  for (const v1::Setting& setting : request.settings())
    entries.push_back({setting.key(), setting.value(), "config set"});
  Reconfigure([&](const auto& apply) { return parts_.store.Set(entries, apply); }, report);
}

void NodeDesk::ReloadConfig(v1::ConfigChange& report) {
  Reconfigure([&](const auto& apply) { return parts_.store.Reload(apply); }, report);
}

void NodeDesk::Reload() try {
  v1::ConfigChange unread;
  ReloadConfig(unread);
} catch (const Refusal&) {  // NOLINT(bugprone-empty-catch): it is in the log.
}

void NodeDesk::Reconfigure(
    const std::function<config::Store::Change(const config::Store::Apply&)>& change,
    v1::ConfigChange& report) const try {
  const config::Store::Change done =
      change([this](const config::Settings& next) { OnLoop([&] { parts_.apply(next); }); });
  Fill(done.applied, *report.mutable_applied());
  Fill(done.pending, *report.mutable_needs_restart());
  Log(done.pending.empty() ? LogLevel::kInfo : LogLevel::kWarning,
      fmt::format("config: applied {}; a restart would apply {}", Listed(done.applied),
                  Listed(done.pending)));
} catch (const Error& error) {
  std::string line = error.message();
  std::ranges::replace(line, '\n', ' ');
  Log(LogLevel::kError, "config: changed nothing: " + line);
  throw Refusal(kInvalid, error.message());
}

}  // namespace gradbus
