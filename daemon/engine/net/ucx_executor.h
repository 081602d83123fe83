#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/engine/net/op_handshake.h"
#include "daemon/engine/net/pipeline.h"
#include "daemon/engine/net/ucx_connections.h"
#include "daemon/engine/transport.h"

namespace gradbus::engine::net {

// Runs one group's operations across nodes. An operation is a handshake, then the data, then an
// exchange of each node's statistics. Host memory goes through the pipeline and GPU memory through
// the CUDA engine. A small operation on host memory needs only the handshake's messages.
// NOLINTNEXTLINE(misc-multiple-inheritance): both are interfaces.
class UcxExecutor : public InterNodeExecutor, MessageLink {
 public:
  // The executor borrows these.
  struct Dependencies {
    Ucx& ucx;
    HostEngine& host;
    InterNodeEngine& gpus;
    StagingGeometry staging;
  };

  UcxExecutor(const Dependencies& dependencies, const plan::Topology& topology,
              Transport::Options options);

  UcxConnections& connections() { return connections_; }

  std::string TransportAddress() const override;
  void Connect(const std::vector<std::string>& addresses) override;
  MessageLink* message_link() override { return this; }
  void Start(const Work& work) override;
  bool Agree() override;
  Progress Run(uint64_t ready_steps, OpStats& stats) override;
  void Cancel() override;
  bool busy() const override { return pipeline_.busy(); }
  RankSet AbsentRanks() const override {
    return handshake_ ? handshake_->AbsentRanks() : RankSet();
  }

 private:
  // How an operation's data travels.
  enum class DataPath : uint8_t { kNone, kInHandshake, kPipeline, kGpus };

  const plan::Topology& topology() const override { return connections_.topology(); }
  void SendPacket(int node, std::string bytes) override {
    connections_.SendPacket(node, std::move(bytes));
  }
  std::optional<Received> TakePacket() override { return connections_.TakePacket(); }
  void MonitorForMessages(bool monitor) override;
  const Error* LossOf(int node) const override;
  std::unique_ptr<GroupExecutor> CreateGpuExecutor(Connections& connections) override {
    return dependencies_.gpus.CreateExecutor(connections);
  }

  void CheckHealth() const;
  DataPath ChooseDataPath(const OpHandshake& handshake) const;
  void SendHandshake(const OpHandshake& handshake);
  void FinishInHandshake(const OpHandshake& handshake);
  void StartOnGpus(const OpHandshake& handshake);
  bool ExchangeStats(OpStats& stats);
  void EndOperation();

  const Dependencies dependencies_;
  Pipeline pipeline_;
  UcxConnections connections_;
  std::unique_ptr<GroupExecutor> gpu_executor_;
  bool connected_ = false;
  bool has_messages_ = false;
  // Whether all nodes use one instruction set, and so would measure the same sum of squares.
  bool same_kernels_ = true;
  std::optional<Error> connect_error_;
  uint64_t operation_ = 0;  // The number of the current or last operation.

  // The current operation.
  Work work_;
  std::optional<OpHandshake> handshake_;
  std::optional<DataPath> path_;  // Set once this node has sent its handshake.
  StepSchedule small_step_;
  std::vector<Request> remote_requests_;
  std::vector<const Request*> all_requests_;
  OpStats own_stats_;
  bool stats_sent_ = false;
};

}  // namespace gradbus::engine::net
