#include "daemon/cluster/rendezvous.h"

#include <optional>
#include <utility>

#include "daemon/cluster/group_connector.h"

namespace gradbus::cluster {

Rendezvous::Rendezvous(Dependencies dependencies, std::string secret)
    : deps_(std::move(dependencies)), secret_(std::move(secret)) {}

std::optional<NetworkInterface> Rendezvous::InterfaceFor(const NetAddress& peer) const {
  const std::optional<NetworkInterface>& chosen = deps_.options.interface;
  return chosen && (chosen->address.loopback() || !peer.loopback()) ? chosen
                                                                    : InterfaceToward(peer);
}

void Rendezvous::Query(const peer::Query& query, ReportCollector::Callback done) {
  Collect(query, nullptr, std::move(done));
}

void Rendezvous::OnQueryMessage(PeerStream& from, const peer::PeerMessage& message) {
  if (message.has_report()) return deps_.reports.OnReport(&from, message.report());
  Expect(message.has_query());
  Collect(message.query(), &from, [&from, id = message.query().id()](const peer::Report& report) {
    peer::PeerMessage answer;
    *answer.mutable_report() = report;
    answer.mutable_report()->set_query_id(id);
    from.Send(answer);
  });
}

void Rendezvous::Collect(const peer::Query& query, const PeerStream* requester,
                         ReportCollector::Callback done) {
  std::vector<PeerStream*> peers = Streams();
  std::erase(peers, requester);
  const ReportCollector::Callback add_own_report = deps_.reports.Start(
      {query, std::move(peers), Now() + QueryTimeout(), std::move(done), requester});
  deps_.request_tick();

  if (!query.has_late_ranks()) {
    return deps_.diagnose(secret_, [add_own_report](const std::optional<std::string>& diagnosis) {
      peer::Report report;
      if (diagnosis) report.add_diagnoses(*diagnosis);
      add_own_report(report);
    });
  }
  peer::Report report;
  if (const auto found = connectors_.find(query.late_ranks().group()); found != connectors_.end()) {
    for (const int rank : Members(found->second->OwnLateRanks(query.late_ranks().operation())))
      report.add_late_ranks(rank);
  }
  add_own_report(report);
}

std::shared_ptr<GroupConnector> Rendezvous::OpenConnector(uint64_t group, plan::Topology topology,
                                                          const std::string& interface,
                                                          Milliseconds timeout) {
  const auto connector = std::make_shared<GroupConnector>(*this, group, std::move(topology));
  connector->OpenExecutor(deps_.transport, interface, timeout);
  return connectors_[group] = connector;
}

void Rendezvous::CloseConnector(uint64_t group) {
  if (const auto closed = connectors_.extract(group)) closed.mapped()->Disconnect();
}

void Rendezvous::CloseConnectors() {
  while (!connectors_.empty()) CloseConnector(connectors_.begin()->first);
}

}  // namespace gradbus::cluster
