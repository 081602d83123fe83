#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "daemon/cluster/rendezvous.h"
#include "daemon/engine/transport.h"

namespace gradbus::cluster {

// Opens one group's connections to the other nodes, and passes failures and queries between them
// and the queue. Only the event loop calls it.
// NOLINTNEXTLINE(misc-multiple-inheritance): the first is an interface.
class GroupConnector final : public queue::RemoteLink,
                             public std::enable_shared_from_this<GroupConnector> {
 public:
  // Borrows `rendezvous` until Disconnect().
  GroupConnector(Rendezvous& rendezvous, uint64_t group, plan::Topology topology)
      : rendezvous_(&rendezvous), group_(group), topology_(std::move(topology)) {}

  // Opens the executor, if the group needs one here, and sends its address to the server.
  void OpenExecutor(engine::Transport& transport, const std::string& interface,
                    Milliseconds timeout);
  void Connect(const peer::TransportAddresses& message);
  // Has the group fail. Of several failures, the one that allows the fewest operations holds.
  void Fail(const queue::GroupFailure& failure);
  void Disconnect() { rendezvous_ = nullptr; }

  // Returns the failure for the loss of a node, which is -1 if it has none of the ranks. `cause` is
  // the text of a stream's loss.
  queue::GroupFailure LossOf(int node, std::string_view name, std::string_view cause) const;
  RankSet OwnLateRanks(uint64_t operation) const {
    return listener_ != nullptr ? listener_->LateRanks(operation) : RankSet();
  }

  void Attach(Listener& listener) override { listener_ = &listener; }
  void Detach() override { listener_ = nullptr; }
  const plan::Topology& topology() const override { return topology_; }
  engine::GroupExecutor* executor() override { return executor_.get(); }
  engine::MessageLink* message_link() override {
    return executor_ ? executor_->message_link() : nullptr;
  }
  void ReportFailure(const queue::GroupFailure& failure) override;
  const std::optional<queue::GroupFailure>& remote_failure() const override { return failure_; }
  void QueryLateRanks(uint64_t operation) override;
  const std::optional<RankSet>& late_ranks() const override { return late_ranks_; }

 private:
  void WakeGroup() const {
    if (listener_ != nullptr) listener_->Wake();
  }
  void OnLateRanks(const peer::Report& report);

  Rendezvous* rendezvous_;
  const uint64_t group_;
  const plan::Topology topology_;
  Listener* listener_ = nullptr;
  std::unique_ptr<engine::InterNodeExecutor> executor_;
  bool connected_ = false;
  std::optional<queue::GroupFailure> failure_;
  uint64_t queries_ = 0;
  std::optional<RankSet> late_ranks_;
};

}  // namespace gradbus::cluster
