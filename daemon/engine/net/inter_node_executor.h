#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/engine/net/op_handshake.h"
#include "daemon/engine/net/pipeline.h"
#include "daemon/engine/tree_reduction.h"

namespace gradbus::engine::net {

// The executors borrow these.
struct ExecutorDependencies {
  HostEngine& host;
  InterNodeEngine& gpus;
  StagingGeometry staging;
  bool allows_nccl = true;  // It is false if tensors must be encrypted.
};

// Runs a group's operations across nodes. An operation is a handshake, then the data, then a sum of
// the nodes' statistics. Host memory goes through the pipeline and GPU memory through the CUDA
// engine. A small operation on host memory needs only the handshake's messages.
class InterNodeExecutor final : public GroupExecutor {
 public:
  // What a group's executors have in common. Only one of them at a time moves data.
  struct Shared {
    Shared(const ExecutorDependencies& given, const Transport::Options& options,
           std::unique_ptr<Endpoints> endpoints, std::unique_ptr<UcxEndpoints> ucx);

    // Throws if NCCL may not be used.
    std::unique_ptr<GroupExecutor> CreateGpuExecutor(Connections& on) const;
    void UpdateMonitoring() { connections.MonitorPeers(has_messages || unfinished != 0); }

    const ExecutorDependencies dependencies;
    NodeLists lists;
    Pipeline pipeline;
    GroupConnections connections;
    std::unique_ptr<GroupExecutor> gpu_executor;
    std::vector<int> gpus;        // Of all ranks.
    std::vector<int> local_gpus;  // Of this node's, as the other nodes have been told.
    uint64_t started = 0;
    int unfinished = 0;
    bool has_messages = false;
  };

  // Borrows `shared`.
  explicit InterNodeExecutor(Shared& shared) : shared_(shared) {}

  void Start(const Work& work) override;
  bool Agree(bool inputs_ready) override;
  Progress Run(uint64_t ready_steps, OpStats& stats) override;
  void Cancel() override;
  bool busy() const override { return moving_ && shared_.pipeline.busy(); }
  RankSet AbsentRanks() const override {
    return handshake_ ? handshake_->AbsentRanks() : RankSet();
  }
  std::optional<RankList> NonfiniteRanks() const override { return nonfinite_ranks_; }

 private:
  // How an operation's data travels.
  enum class DataPath : uint8_t { kNone, kInHandshake, kPipeline, kGpus };

  DataPath ChooseDataPath() const;
  void BeginHandshake();
  // Returns whether the nodes have told each other of the ranks that use another GPU now.
  bool ExchangeGpus();
  Progress MoveData(uint64_t ready_steps);
  void StartOnGpus();
  bool SumStats(OpStats& stats);
  void End();

  Shared& shared_;
  StepProgram small_step_;
  RankList nonfinite_ranks_;

  // The current operation.
  uint64_t operation_ = 0;  // Its number, or 0 if there is none.
  Work work_;
  DataPath path_ = DataPath::kNone;
  std::optional<OpHandshake> handshake_;
  std::vector<int> own_gpus_;
  std::string moved_gpus_;
  std::optional<TreeReduction> gpu_exchange_;
  bool moving_ = false;
  OpStats own_stats_;
  std::optional<TreeReduction> stats_sum_;  // It is set once this node's data has moved.
};

}  // namespace gradbus::engine::net
