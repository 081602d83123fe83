#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "daemon/queue/rank_endpoint.h"

namespace gradbus::scale {

// An operation on one float32 tensor.
struct Workload {
  OpKind kind = OpKind::kAllReduce;  // Or a reduce-scatter, an all-gather or a level-2 gradient.
  uint64_t count = 64;
  uint32_t shard_size = 0;
  bool in_order = false;  // Its steps must go in order, as those of ordinary memory must.
};

// One process's place in one generation. It makes up the inputs, and checks every result.
class VirtualRank final : public RankEndpoint {
 public:
  // Returns what a process adds to each element of its inputs.
  static int WeightOf(int process) { return process % 5; }

  // `total_weight` returns that of all processes in the generation, and `now` the node's time.
  VirtualRank(int process, std::function<int64_t(const VirtualRank&)> total_weight,
              std::function<Time()> now)
      : process_(process), total_weight_(std::move(total_weight)), now_(std::move(now)) {}

  void Submit(const Workload& workload);
  size_t unfinished() const { return operations_.size(); }

  void Admit(const RankAssignment& given, const Lineage& its_lineage) override;
  void Evict(uint32_t /*generation*/) override { evicted = true; }
  void SetStandbys(std::span<const NetAddress> given) override {
    standbys.assign(given.begin(),
                    given.begin() + std::min<ptrdiff_t>(std::ssize(given), kMaxStandbys));
  }
  void Fail(const Error& error) override;
  const Request* Next() override {
    return read_ < operations_.size() ? &operations_[read_++].request : nullptr;
  }
  void ExpectLast() override {}
  bool StreamArrived(size_t /*ahead*/) const override { return true; }
  bool Begin(size_t /*ahead*/) override { return true; }
  uint64_t StagedSteps() const override { return UINT64_MAX; }
  void FinishSteps(uint64_t /*steps*/) override {}
  // Throws std::logic_error if the result is wrong.
  void Complete(const OpResult& result) override;
  void SetAsleep(bool /*asleep*/) override {}
  int cpu() const override { return 0; }

  std::string failure_text() const { return failure ? failure->message() : "it has not failed"; }

  RankAssignment assignment;
  Lineage lineage;
  std::vector<NetAddress> standbys;
  bool evicted = false;
  std::optional<Error> failure;
  uint64_t completed = 0;
  Time last_event;  // When it was admitted, finished an operation or failed.

 private:
  struct Submitted {
    Request request;
    std::vector<float> input;
    std::vector<float> output;
    std::vector<float> accumulator;
  };

  // Returns the part of an input that all processes have in common.
  static float CommonOf(uint64_t operation, uint64_t element) {
    return static_cast<float>((operation % 3) + (element % 7));
  }

  const int process_;
  const std::function<int64_t(const VirtualRank&)> total_weight_;
  const std::function<Time()> now_;
  std::deque<Submitted> operations_;
  size_t read_ = 0;
  std::byte slot_{};
};

}  // namespace gradbus::scale
