// Ranks and an engine that the tests of the queue and the cluster move by hand.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "daemon/engine/sliced_executor.h"
#include "daemon/queue/rank_endpoint.h"

namespace gradbus::queue {

inline constexpr StagingGeometry kStaging = {8, 4096};
inline constexpr uint64_t kStepElements = 1024;
inline constexpr Departure kDied = {Departure::Kind::kLost, "died"};
inline constexpr Departure kLeft = {Departure::Kind::kLeft, "left"};

struct FakeRank : RankEndpoint {
  void Submit(uint64_t steps, bool staged = false) {
    request = Request();
    request->spec.kind = OpKind::kAllReduce;
    request->shapes = {{.count = steps * kStepElements}};
    request->staging = staged ? &slot : nullptr;
    rang = asleep;
  }
  // Returns what the library would say when it rejoins after this generation.
  RejoinInfo Rejoin(bool shrink, Milliseconds timeout, const RankSet& lost = {}) const {
    RejoinInfo info = {assignment.generation, shrink, RangesOf(lost), timeout, lineage,
                       assignment.rank};
    if (fences > 1) info.lineage.dropped = 0;
    return info;
  }
  // Whether the doorbell has rung since the last call.
  bool TakeRing() { return std::exchange(rang, false); }

  void Admit(const RankAssignment& given, const Lineage& its_lineage) override {
    assignment = given;
    lineage = its_lineage;
    ++fences;
  }
  void Evict(uint32_t generation) override { evicted_by = generation; }
  void SetStandbys(std::span<const NetAddress> given) override {
    standbys.assign(given.begin(), given.end());
  }
  const Request* Next() override {
    ++polls;
    return request && !std::exchange(taken, true) ? &*request : nullptr;
  }
  void ExpectLast() override { last = true; }
  bool StreamArrived(size_t /*ahead*/) const override { return stream_arrived; }
  bool Begin(size_t /*ahead*/) override { return !revoked; }
  uint64_t StagedSteps() const override { return staged_steps; }
  void FinishSteps(uint64_t steps) override { finished_steps = steps; }
  void Complete(const OpResult& /*result*/) override {
    ++fences;
    taken = false;
    request.reset();
  }
  void Fail(const Error& error) override { failure = error.message(); }
  void SetAsleep(bool now_asleep) override { asleep = now_asleep; }
  int cpu() const override { return 0; }

  std::optional<Request> request;
  bool taken = false;
  std::byte slot{};
  RankAssignment assignment;
  Lineage lineage;
  uint32_t evicted_by = 0;
  std::vector<NetAddress> standbys;
  uint64_t staged_steps = 0;
  uint64_t finished_steps = 0;
  int fences = 0;
  int polls = 0;
  bool last = false;
  bool stream_arrived = false;
  bool revoked = false;
  bool asleep = false;
  bool rang = false;
  std::string failure;
};

struct FakeEngine final : engine::Engine {
  struct Executor final : engine::SlicedExecutor {
    explicit Executor(FakeEngine& engine) : owner(engine) {}
    FakeEngine& owner;
    std::vector<const Request*> held;

   private:
    uint64_t MaxSliceSteps() const override { return 256; }
    void StartSlice(Range steps) override {
      owner.slices.push_back(steps);
      held.assign(work().requests.begin(), work().requests.end());
      owner.writing.insert(owner.writing.end(), held.begin(), held.end());
    }
    bool TryFinishSlice(OpStats&) override {
      if (owner.broken) Throw(ErrorCode::kGpuFailed, "the engine has failed");
      if (!owner.stalled) Release();
      return !owner.stalled;
    }
    void CancelSlice() override {
      owner.on_cancel();
      Release();
    }
    void Release() {
      for (const Request* request : std::exchange(held, {})) std::erase(owner.writing, request);
    }
  };
  std::unique_ptr<engine::GroupExecutor> CreateExecutor() override {
    return std::make_unique<Executor>(*this);
  }

  std::vector<Range> slices;
  std::vector<const Request*> writing;
  bool stalled = false;
  bool broken = false;
  std::function<void()> on_cancel = [] {};
};

}  // namespace gradbus::queue
