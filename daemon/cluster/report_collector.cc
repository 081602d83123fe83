#include "daemon/cluster/report_collector.h"

#include <algorithm>
#include <utility>

namespace gradbus::cluster {

uint64_t ReportCollector::Start(std::unordered_set<uint64_t> awaited, Time deadline,
                                Callback done) {
  pending_[++last_id_] = {std::move(awaited), deadline, std::move(done), {}};
  return last_id_;
}

void ReportCollector::OnReport(uint64_t from, const peer::Report& report) {
  const auto found = pending_.find(report.query_id());
  if (found == pending_.end() || !found->second.awaited.contains(from)) return;
  Pending& pending = found->second;
  pending.report.MergeFrom(report);
  if (!report.more()) pending.awaited.erase(from);
  if (!pending.awaited.empty()) return;
  pending.done(pending.report);
  pending_.erase(found);
}

void ReportCollector::Forget(uint64_t node) {
  for (auto next = pending_.begin(); next != pending_.end();) {
    peer::Report nothing;
    nothing.set_query_id(next++->first);
    OnReport(node, nothing);
  }
}

Time ReportCollector::Tick(Time now) {
  Time next = kNever;
  std::erase_if(pending_, [&](const auto& entry) {
    const Pending& pending = entry.second;
    const bool overdue = now >= pending.deadline;
    if (overdue) {
      pending.done(pending.report);
    } else {
      next = std::min(next, pending.deadline);
    }
    return overdue;
  });
  return next;
}

}  // namespace gradbus::cluster
