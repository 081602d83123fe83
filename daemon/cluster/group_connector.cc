#include "daemon/cluster/group_connector.h"

#include <algorithm>

namespace gradbus::cluster {

void GroupConnector::Connect(engine::Transport& transport, const peer::GroupFormed& formed,
                             const std::string& secret,
                             const std::shared_ptr<PeerListener>& port) try {
  if (topology_->here < 0 || topology_->nodes() == 1) return;
  engine::Transport::Options options = {topology_,
                                        {},
                                        formed.id(),
                                        secret,
                                        ReadTimeout(formed.timeout_ms()),
                                        [this] { WakeGroup(); }};
  options.addresses.reserve(formed.peer_ports_size());
  for (const std::string& text : formed.peer_ports()) {
    const std::optional<NetAddress> address = NetAddress::Parse(text);
    // Any user can run a server, so it must not send the daemon to a privileged port.
    if (!address || !port || (address->port < kLowestPort && address->port != port->address().port))
      Throw(ErrorCode::kUnsupported, "a node has no usable peer port; see the daemons' logs");
    options.addresses.push_back(*address);
  }
  listening_.emplace(port);
  transport_ = transport.Open(std::move(options));
} catch (const Error& error) {
  const RankSet ranks = topology_->RanksOn(topology_->here);
  Fail({{error.code(), fmt::format("{}: {}", topology_->Describe(ranks), error.what()),
         RankList::Of(ranks)}});
}

int GroupConnector::NodeOf(uint64_t daemon) const {
  const auto found = std::ranges::find(daemons_, daemon);
  return found == daemons_.end() ? -1 : static_cast<int>(found - daemons_.begin());
}

void GroupConnector::Fail(const queue::GroupFailure& failure) {
  if (failure_ && failure_->completed <= failure.completed) return;
  failure_ = failure;
  WakeGroup();
}

queue::GroupFailure GroupConnector::LossOf(int node, std::string_view name,
                                           std::string_view cause) const {
  const RankSet ranks = topology_->RanksOn(node);
  return {
      {ErrorCode::kRankLost,
       fmt::format("lost {}: the daemon there {}; mend that and rejoin",
                   ranks.any() ? topology_->Describe(ranks) : fmt::format("node {}", name), cause),
       RankList::Of(ranks)}};
}

void GroupConnector::ReportFailure(const queue::GroupFailure& failure) {
  // A server without ranks of the group has news only if an operator has aborted the group there.
  if (rendezvous_ != nullptr && (topology_->here >= 0 || !failure_))
    rendezvous_->SendToServer(GroupFailedMessage(group_, failure));
}

void GroupConnector::QueryLateRanks(uint64_t operation) {
  late_ranks_.reset();
  const uint64_t number = ++queries_;
  if (rendezvous_ == nullptr) return OnLateRanks({});
  peer::Query query;
  query.mutable_late_ranks()->set_group(group_);
  query.mutable_late_ranks()->set_operation(operation);
  rendezvous_->Query(query, [weak = weak_from_this(), number](const peer::Report& report) {
    if (const auto self = weak.lock(); self && self->queries_ == number) self->OnLateRanks(report);
  });
}

void GroupConnector::OnLateRanks(const peer::Report& report) {
  late_ranks_ = SetOf(Read(report.late_ranks())) & AllRanks(topology_->world_size()) &
                ~topology_->RanksOn(topology_->here);
  WakeGroup();
}

}  // namespace gradbus::cluster
