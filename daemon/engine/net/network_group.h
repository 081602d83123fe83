#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "daemon/engine/net/inter_node_executor.h"

namespace gradbus::engine::net {

// One group's share of the inter-node engine: its connections, its executors and its message link.
// NOLINTNEXTLINE(misc-multiple-inheritance): both are interfaces.
class NetworkGroup : public InterNodeGroup, MessageLink {
 public:
  // `ucx` may be null.
  NetworkGroup(const ExecutorDependencies& dependencies, const Transport::Options& options,
               std::unique_ptr<Endpoints> endpoints, std::unique_ptr<UcxEndpoints> ucx)
      : shared_(dependencies, options, std::move(endpoints), std::move(ucx)),
        executors_{InterNodeExecutor(shared_), InterNodeExecutor(shared_)} {}

  GroupConnections& connections() { return shared_.connections; }

  GroupExecutor& executor(size_t index) override { return executors_.at(index); }
  MessageLink* message_link() override { return this; }

 private:
  const plan::Topology& topology() const override { return shared_.connections.topology(); }
  const std::vector<int>& contacts() const override { return shared_.connections.contacts(); }
  void Contact(int node) override { connections().Contact(node); }
  void SendPacket(int node, std::string bytes) override {
    connections().SendPacket(node, std::move(bytes));
  }
  std::optional<Received> TakePacket() override { return connections().TakePacket(); }
  void MonitorForMessages(bool monitor) override {
    shared_.has_messages = monitor;
    shared_.UpdateMonitoring();
  }
  const Error* LossOf(int node) const override { return shared_.connections.LossOf(node); }
  bool HasHungUp(int node) const override { return shared_.connections.HasHungUp(node); }
  std::unique_ptr<GroupExecutor> CreateGpuExecutor(Connections& connections) override {
    return shared_.CreateGpuExecutor(connections);
  }

  InterNodeExecutor::Shared shared_;
  std::array<InterNodeExecutor, kExecutors> executors_;
};

}  // namespace gradbus::engine::net
