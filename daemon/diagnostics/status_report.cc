#include "daemon/diagnostics/status_report.h"

#include <unistd.h>

#include <algorithm>

#include "base/version.h"

namespace gradbus {
namespace {

void Fill(const queue::Counts& counts, v1::Counts& report) {
  report.set_operations(counts.operations);
  report.set_bytes(counts.bytes);
}

static_assert(static_cast<int>(queue::GroupState::kForming) + 1 == v1::Group::FORMING &&
              static_cast<int>(queue::GroupState::kReady) + 1 == v1::Group::READY &&
              static_cast<int>(queue::GroupState::kFailed) + 1 == v1::Group::FAILED);

void FillGpus(const queue::GroupStatus& group, const engine::CudaStatus& cuda, v1::Group& report) {
  for (v1::Rank& entry : *report.mutable_ranks()) {
    const int number = std::ranges::find(group.ranks, entry.rank(), &queue::RankStatus::rank)->gpu;
    const auto gpu = std::ranges::find(cuda.gpus, number, &engine::GpuStatus::number);
    if (gpu != cuda.gpus.end()) entry.set_gpu(format_as(gpu->uuid));
  }
}

void Fill(const engine::GpuStatus& gpu, v1::Gpu& report) {
  report.set_uuid(format_as(gpu.uuid));
  report.set_name(gpu.name);
  report.set_mapped_buffers(gpu.mapped_buffers);
  report.set_mapped_bytes(gpu.mapped_bytes);
  report.set_fault(gpu.fault);
}

}  // namespace

void FillGroupReport(const queue::GroupStatus& group, Time now, v1::Group& report) {
  report.set_name(group.name);
  report.set_generation(group.generation);
  report.set_world_size(group.world_size);
  report.set_state(static_cast<v1::Group::State>(static_cast<int>(group.state) + 1));
  report.set_error(group.error);
  report.set_waiting_seconds(WaitingSeconds(group, now));
  Fill(group.counts, *report.mutable_counts());
  Fill(group.messages, *report.mutable_messages());
  report.set_open_messages(group.open_messages);
  report.set_unlisted_ranks(group.unlisted_ranks);
  report.set_gpu_path(GpuActivity::DescribePaths(group.gpu_paths));
  for (const queue::RankStatus& rank : group.ranks) {
    if (rank.departure) continue;
    v1::Rank& entry = *report.add_ranks();
    entry.set_rank(rank.rank);
    entry.set_pid(rank.pid);
    entry.set_uid(rank.uid);
    entry.set_node(rank.node);
    entry.set_far(rank.remote);
    entry.set_waiting(rank.waiting);
    entry.set_staged_bytes(rank.staged_bytes);
    entry.set_queued_operations(rank.queued);
    entry.set_late_seconds(Seconds(rank.lateness));
  }
  if (const auto& first = group.first_nonfinite) {
    v1::NonFinite& entry = *report.mutable_first_nonfinite();
    entry.set_operation(first->operation);
    entry.mutable_ranks()->Assign(first->ranks.begin(), first->ranks.end());
    entry.set_seconds_ago(Seconds(now - first->when));
  }
}

void FillOperationReport(const queue::OpRecord& record, int world_size, Time now,
                         v1::Operation& report) {
  report.set_number(record.number);
  report.set_kind(fmt::to_string(record.kind));
  report.set_bytes(record.bytes);
  report.set_seconds_ago(Seconds(now - record.opened));
  const bool by_rank = world_size <= kMaxReportedRanks && !record.message;
  if (by_rank) report.mutable_arrival_seconds()->Resize(world_size, -1);
  for (const auto [rank, time] : record.arrivals) {
    const double seconds = time == kNever ? -1 : Seconds(time - record.opened);
    by_rank ? report.set_arrival_seconds(rank, seconds) : report.add_arrival_seconds(seconds);
    if (!by_rank && !record.message) report.add_arrival_ranks(rank);
  }
  if (const auto& message = record.message) {
    report.mutable_message()->set_sender(message->sender);
    report.mutable_message()->set_receiver(message->receiver);
    report.mutable_message()->set_tag(message->tag);
  }
  for (const GpuActivity::Span& span : record.gpu.spans) {
    v1::Operation::GpuSpan& entry = *report.add_gpu_spans();
    entry.set_kind(format_as(span.kind));
    entry.set_begin_seconds(Seconds(span.begin - record.opened));
    entry.set_end_seconds(Seconds(span.end - record.opened));
    entry.set_bytes(span.bytes);
  }
  if (record.finished == kNever) return;
  const Time complete = record.last_arrival();
  report.set_finished(true);
  report.set_arriving_seconds(Seconds(complete - record.opened));
  report.set_staging_seconds(Seconds(record.finished - complete - record.engine));
  report.set_engine_seconds(Seconds(record.engine));
  report.mutable_nonfinite_ranks()->Assign(record.nonfinite_ranks.begin(),
                                           record.nonfinite_ranks.end());
}

void FillStatusReport(const DaemonStatus& status, v1::GetStatusResponse& report) {
  v1::Daemon& daemon = *report.mutable_daemon();
  daemon.set_version(kVersion);
  daemon.set_pid(getpid());
  daemon.set_uptime_seconds(static_cast<uint64_t>(Seconds(status.uptime)));
  daemon.set_threads(status.threads);
  daemon.set_simd(status.simd);
  const auto text = [](const NetAddress& at) { return at.empty() ? "" : format_as(at); };
  daemon.set_peer_address(text(status.peer_address));
  daemon.set_control_address(text(status.control_address));
  daemon.set_metrics_address(text(status.metrics_address));
  daemon.set_draining(status.draining);
  daemon.set_idle(status.idle);
  daemon.set_sessions(status.sessions);
  daemon.set_stuck_call(status.cuda.stuck_call);
  daemon.set_communicators(status.cuda.communicators);
  for (const engine::GpuStatus& gpu : status.cuda.gpus) Fill(gpu, *daemon.add_gpus());
  Fill(status.queue.counts, *report.mutable_counts());
  for (const queue::JobStatus& job : status.queue.jobs) {
    v1::Job& entry = *report.add_jobs();
    entry.set_id(job.id);
    entry.set_name(job.name);
    Fill(job.counts, *entry.mutable_counts());
    entry.set_weight(job.weight);
    entry.set_uid(job.user);
    for (const queue::GroupStatus& group : job.groups) {
      v1::Group& group_report = *entry.add_groups();
      FillGroupReport(group, status.now, group_report);
      FillGpus(group, status.cuda, group_report);
    }
  }
}

}  // namespace gradbus
