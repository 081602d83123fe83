#include "daemon/cluster/group_connector.h"

namespace gradbus::cluster {

void GroupConnector::OpenExecutor(engine::Transport& transport, const std::string& interface,
                                  Milliseconds timeout) try {
  if (topology_.here < 0 || topology_.nodes() == 1) return;
  executor_ = transport.Open(topology_, {interface, timeout, [this] { WakeGroup(); }});
  peer::PeerMessage message;
  message.mutable_transport_addresses()->set_group(group_);
  message.mutable_transport_addresses()->add_addresses(executor_->TransportAddress());
  rendezvous_->SendToServer(message);
} catch (const Error& error) {
  const RankSet ranks = topology_.RanksOn(topology_.here);
  Fail({{error.code(), fmt::format("{}: {}", topology_.Describe(ranks), error.what()),
         RankList::Of(ranks)}});
}

void GroupConnector::Connect(const peer::TransportAddresses& message) {
  Expect(message.addresses_size() == topology_.nodes() && !std::exchange(connected_, true));
  if (executor_) executor_->Connect({message.addresses().begin(), message.addresses().end()});
  WakeGroup();
}

void GroupConnector::Fail(const queue::GroupFailure& failure) {
  if (failure_ && failure_->completed <= failure.completed) return;
  failure_ = failure;
  WakeGroup();
}

queue::GroupFailure GroupConnector::LossOf(int node, std::string_view name,
                                           std::string_view cause) const {
  const RankSet ranks = topology_.RanksOn(node);
  return {
      {ErrorCode::kRankLost,
       fmt::format("lost {}: the daemon there {}; mend that and rejoin",
                   ranks.any() ? topology_.Describe(ranks) : fmt::format("node {}", name), cause),
       RankList::Of(ranks)}};
}

void GroupConnector::ReportFailure(const queue::GroupFailure& failure) {
  // A server without ranks of the group has news only if an operator has aborted the group there.
  if (rendezvous_ != nullptr && (topology_.here >= 0 || !failure_))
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
  RankSet& late = late_ranks_.emplace();
  for (const uint32_t rank : report.late_ranks()) {
    if (rank < topology_.node_of.size() && topology_.node_of[rank] != topology_.here)
      late.set(rank);
  }
  WakeGroup();
}

}  // namespace gradbus::cluster
