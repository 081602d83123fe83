#include "daemon/cluster/rendezvous.h"

#include <optional>
#include <utility>

#include "daemon/cluster/group_connector.h"

namespace gradbus::cluster {

Rendezvous::Rendezvous(Dependencies dependencies, std::string secret)
    : deps_(std::move(dependencies)), secret_(std::move(secret)) {}

peer::PeerMessage Rendezvous::StartQuery(const peer::Query& query,
                                         std::unordered_set<uint64_t> others, Milliseconds timeout,
                                         ReportCollector::Callback done) {
  deps_.request_tick();
  others.insert(ReportCollector::kSelf);
  peer::PeerMessage message;
  *message.mutable_query() = query;
  message.mutable_query()->set_id(
      reports_->Start(std::move(others), Now() + timeout, std::move(done)));
  Answer(message.query(),
         std::bind_front(&ReportCollector::OnReport, reports_.get(), ReportCollector::kSelf));
  return message;
}

void Rendezvous::Answer(const peer::Query& query, ReportCollector::Callback done) {
  peer::Report report;
  report.set_query_id(query.id());
  if (!query.has_late_ranks()) {
    return deps_.diagnose(secret_,
                          [report, done = std::move(done), alive = std::weak_ptr(reports_)](
                              const std::optional<std::string>& diagnosis) mutable {
                            if (diagnosis) report.add_diagnoses(*diagnosis);
                            if (!alive.expired()) done(report);
                          });
  }
  if (const auto found = connectors_.find(query.late_ranks().group()); found != connectors_.end()) {
    Write(RangesOf(found->second->OwnLateRanks(query.late_ranks().operation())),
          *report.mutable_late_ranks());
  }
  done(report);
}

std::shared_ptr<GroupConnector> Rendezvous::OpenConnector(
    const peer::GroupFormed& formed, plan::Topology topology,
    const std::shared_ptr<PeerListener>& port) {
  const auto connector = std::make_shared<GroupConnector>(*this, formed, std::move(topology));
  connector->Connect(deps_.transport, formed, secret_, port);
  return connectors_[formed.group()] = connector;
}

void Rendezvous::CloseConnector(uint64_t group) {
  if (const auto closed = connectors_.extract(group)) closed.mapped()->Disconnect();
}

void Rendezvous::CloseConnectors() {
  while (!connectors_.empty()) CloseConnector(connectors_.begin()->first);
}

}  // namespace gradbus::cluster
