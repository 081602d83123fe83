#include "daemon/diagnostics/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <ranges>

#include "base/printable.h"
#include "daemon/diagnostics/status_report.h"
#include "daemon/queue/stragglers.h"
#include "proto/control.pb.h"

namespace gradbus {
namespace {

using queue::GroupStatus;
using queue::JobStatus;
using queue::OpRecord;
using queue::RankStatus;

constexpr bool Same(queue::Stall::Stage stage, v1::Stall::Stage reported) {
  return static_cast<int>(stage) + 1 == reported;
}
static_assert(Same(queue::Stall::Stage::kJoining, v1::Stall::JOINING) &&
              Same(queue::Stall::Stage::kRunning, v1::Stall::RUNNING));

// Returns the process's state letter from proc(5), or 0 if the process cannot be seen.
char ProcessState(int pid) {
  std::ifstream file(fmt::format("/proc/{}/stat", pid));
  std::string text;
  // The program's name comes before the state, and may hold parentheses and line ends.
  std::getline(file, text, '\0');
  const size_t name_end = text.rfind(") ");
  return name_end == std::string::npos ? '\0' : text[name_end + 2];
}

v1::Suspect::Process ProcessOf(const RankStatus& rank) {
  if (rank.remote) {
    // The node of a rank that has gone may have said so, and then hung up.
    if (!rank.departure || rank.departure->cause == kLostWithNode.cause)
      return v1::Suspect::OUT_OF_REACH;
    return rank.departure->kind == Departure::Kind::kLost ? v1::Suspect::GONE : v1::Suspect::LEFT;
  }
  const char state = ProcessState(rank.pid);
  const bool dead = state == 'Z' || state == 'X';
  if (rank.departure) {
    const bool lives = rank.departure->kind != Departure::Kind::kLost && state != 0 && !dead;
    return lives ? v1::Suspect::LEFT : v1::Suspect::GONE;
  }
  if (state == 0) return v1::Suspect::PROCESS_UNSPECIFIED;
  if (dead) return v1::Suspect::GONE;
  if (state == 'T' || state == 't') return v1::Suspect::STOPPED;
  return state == 'D' ? v1::Suspect::BLOCKED : v1::Suspect::RUNNING;
}

class Diagnoser {
 public:
  Diagnoser(const JobStatus& job, const GroupStatus& group, Time now)
      : job_(job), group_(group), now_(now) {}

  void Fill(bool history, v1::Diagnosis& report) const {
    report.set_job_id(job_.id);
    report.set_job_name(job_.name);
    FillGroupReport(group_, now_, *report.mutable_group());
    const bool over = group_.failed_at != kNever;
    if (over) report.set_failed_seconds_ago(Seconds(now_ - group_.failed_at));
    RankSet suspects = group_.state == queue::GroupState::kFailed ? group_.culprits : RankSet();
    if (const auto& stall = group_.stall) {
      Fill(*stall, *report.mutable_stall());
      if (!over) suspects = stall->awaited;
    }
    for (const queue::AwaitedMessage& message : group_.awaited_messages) {
      Fill(message, *report.add_awaited_messages());
      if (message.envelope.peer != kAnySource) suspects.set(message.envelope.peer);
    }
    for (const int rank : Members(suspects) | std::views::take(kMaxReportedRanks))
      FillSuspect(rank, *report.add_suspects());
    for (const queue::Straggler& straggler : queue::FindStragglers(group_.history)) {
      Fill(straggler, *report.add_stragglers());
    }
    if (!history) return;
    for (const OpRecord& record : group_.history)
      FillOperationReport(record, group_.world_size, now_, *report.add_history());
  }

  void FillLocalRanks(v1::Diagnosis& report) const {
    for (const RankStatus& rank : group_.ranks) {
      if (!rank.remote) FillSuspect(rank.rank, *report.add_residents());
    }
  }

 private:
  void Fill(const queue::Stall& stall, v1::Stall& report) const {
    report.set_stage(static_cast<v1::Stall::Stage>(static_cast<int>(stall.stage) + 1));
    report.set_operation(stall.operation);
    if (stall.operation != 0) report.set_kind(fmt::to_string(stall.kind));
    report.set_seconds(Seconds(std::min(now_, group_.failed_at) - stall.since));
    for (const int rank : Members(stall.awaited)) report.add_awaited_ranks(rank);
  }

  void Fill(const queue::AwaitedMessage& message, v1::AwaitedMessage& report) const {
    report.set_rank(message.rank);
    report.set_kind(fmt::to_string(message.envelope.kind));
    report.set_peer(message.envelope.peer);
    report.set_tag(message.envelope.tag);
    report.set_bytes(message.envelope.bytes());
    report.set_seconds(Seconds(now_ - message.since));
  }

  void Fill(const queue::Straggler& straggler, v1::Straggler& report) const {
    report.set_rank(straggler.rank);
    const RankStatus rank = group_.Find(straggler.rank).value_or(RankStatus());
    report.set_pid(rank.pid);
    report.set_node(rank.node);
    report.set_late_operations(straggler.late_operations);
    report.set_operations(straggler.operations);
    report.set_late_seconds(Seconds(straggler.lateness));
    report.set_share(straggler.share);
  }

  void Fill(const GroupStatus& group, uint64_t operation, OpKind kind, Time when,
            v1::Activity& report) const {
    report.set_group(group.name);
    report.set_operation(operation);
    if (operation != 0) report.set_kind(fmt::to_string(kind));
    report.set_seconds_ago(Seconds(now_ - when));
  }

  // A rank that a group's next generation waits for is known from the one before.
  std::optional<RankStatus> Identify(int rank) const {
    if (std::optional<RankStatus> member = group_.Find(rank)) return member;
    for (const GroupStatus& other : job_.groups) {
      if (other.name == group_.name && other.generation + 1 == group_.generation)
        return other.Find(rank);
    }
    return std::nullopt;
  }

  void FillSuspect(int rank, v1::Suspect& report) const {
    report.set_rank(rank);
    const std::optional<RankStatus> suspect = Identify(rank);
    report.set_process(suspect ? ProcessOf(*suspect) : v1::Suspect::NEVER_JOINED);
    if (!suspect) return;
    report.set_pid(suspect->pid);
    report.set_node(suspect->node);
    if (suspect->remote) return;
    report.set_location(Printable(suspect->location));
    Time latest;
    Time longest_wait = kNever;
    for (const GroupStatus& group : job_.groups) {
      const auto member = std::ranges::find_if(group.ranks, [&](const RankStatus& each) {
        return !each.remote && each.client == suspect->client;
      });
      if (member == group.ranks.end()) continue;
      for (const OpRecord& record : group.history) {
        if (record.finished == kNever || record.finished < latest) continue;
        latest = record.finished;
        Fill(group, record.number, record.kind, record.finished, *report.mutable_last_finished());
      }
      const auto& stall = group.stall;
      if (!stall || group.failed_at != kNever || member->departure) continue;
      if (!stall->awaited[member->rank] && stall->since < longest_wait) {
        longest_wait = stall->since;
        Fill(group, stall->operation, stall->kind, stall->since, *report.mutable_waiting_for());
      }
    }
  }

  const JobStatus& job_;
  const GroupStatus& group_;
  const Time now_;
};

}  // namespace

void FillDiagnosis(const queue::QueueStatus& status, Time now, const v1::DiagnoseRequest& request,
                   v1::DiagnoseResponse& report) {
  for (const std::vector<JobStatus>* jobs : {&status.jobs, &status.ended}) {
    for (const JobStatus& job : *jobs) {
      if (!queue::Selects(request.job(), job.id, job.name)) continue;
      for (const GroupStatus& group : job.groups) {
        v1::Diagnosis& entry = *report.add_groups();
        entry.set_ended(jobs == &status.ended);
        Diagnoser(job, group, now).Fill(request.history(), entry);
      }
    }
  }
}

std::string DiagnoseForPeers(const queue::QueueStatus& status, Time now, uint64_t job) {
  v1::DiagnoseResponse report;
  for (const JobStatus& each : status.jobs) {
    if (each.id != job) continue;
    for (const GroupStatus& group : each.groups) {
      const Diagnoser diagnoser(each, group, now);
      v1::Diagnosis& entry = *report.add_groups();
      diagnoser.Fill(/*history=*/false, entry);
      diagnoser.FillLocalRanks(entry);
    }
  }
  return report.SerializeAsString();
}

}  // namespace gradbus
