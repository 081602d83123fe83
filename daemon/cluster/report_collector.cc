#include "daemon/cluster/report_collector.h"

#include <algorithm>
#include <utility>

namespace gradbus::cluster {

ReportCollector::Callback ReportCollector::Start(Request request) {
  const uint64_t id = ++last_id_;
  peer::PeerMessage message;
  *message.mutable_query() = request.query;
  message.mutable_query()->set_id(id);
  Pending& pending = pending_[id] = {std::move(request), {nullptr}, {}};
  for (PeerStream* stream : pending.request.peers) {
    pending.awaited.insert(stream);
    stream->Send(message);
  }
  return [this, id](peer::Report report) {
    report.set_query_id(id);
    OnReport(nullptr, report);
  };
}

void ReportCollector::OnReport(const PeerStream* from, const peer::Report& report) {
  const auto found = pending_.find(report.query_id());
  if (found == pending_.end() || found->second.awaited.erase(from) == 0) return;
  Pending& pending = found->second;
  pending.report.MergeFrom(report);
  if (!pending.awaited.empty()) return;
  pending.request.done(pending.report);
  pending_.erase(found);
}

void ReportCollector::Forget(const PeerStream& stream) {
  std::erase_if(pending_,
                [&](const auto& entry) { return entry.second.request.requester == &stream; });
  for (auto next = pending_.begin(); next != pending_.end();) {
    peer::Report nothing;
    nothing.set_query_id(next++->first);
    OnReport(&stream, nothing);
  }
}

Time ReportCollector::Tick(Time now) {
  Time next = kNever;
  std::erase_if(pending_, [&](const auto& entry) {
    const Request& request = entry.second.request;
    const bool overdue = now >= request.deadline;
    if (overdue) {
      request.done(entry.second.report);
    } else {
      next = std::min(next, request.deadline);
    }
    return overdue;
  });
  return next;
}

}  // namespace gradbus::cluster
