#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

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
  GroupConnector(Rendezvous& rendezvous, const peer::GroupFormed& formed, plan::Topology topology)
      : rendezvous_(&rendezvous),
        group_(formed.group()),
        daemons_(formed.daemons().begin(), formed.daemons().end()),
        topology_(std::make_shared<const plan::Topology>(std::move(topology))) {}

  // Opens the transport and keeps `port` listening, if the group needs those here.
  void Connect(engine::Transport& transport, const peer::GroupFormed& formed,
               const std::string& secret, const std::shared_ptr<PeerListener>& port);
  // Has the group fail. Of several failures, the one that allows the fewest operations holds.
  void Fail(const queue::GroupFailure& failure);
  void Disconnect() { rendezvous_ = nullptr; }

  // Returns a daemon's number in the group, or -1 if it has none of the ranks.
  int NodeOf(uint64_t daemon) const;
  // Returns the failure for the loss of a node, which may be -1. `cause` is the text of a stream's
  // loss.
  queue::GroupFailure LossOf(int node, std::string_view name, std::string_view cause) const;
  RankSet OwnLateRanks(uint64_t operation) const {
    return listener_ != nullptr ? listener_->LateRanks(operation) : RankSet();
  }

  void Attach(Listener& listener) override { listener_ = &listener; }
  void Detach() override { listener_ = nullptr; }
  const std::shared_ptr<const plan::Topology>& topology() const override { return topology_; }
  engine::InterNodeGroup* transport() override { return transport_.get(); }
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
  const std::vector<uint64_t> daemons_;  // By node.
  const std::shared_ptr<const plan::Topology> topology_;
  Listener* listener_ = nullptr;
  std::optional<PeerListener::Hold> listening_;
  std::unique_ptr<engine::InterNodeGroup> transport_;
  std::optional<queue::GroupFailure> failure_;
  uint64_t queries_ = 0;
  std::optional<RankSet> late_ranks_;
};

}  // namespace gradbus::cluster
