#include "daemon/engine/host/host_engine.h"

#include <gtest/gtest.h>

#include <array>

namespace gradbus::engine {
namespace {

constexpr uint64_t kSteps = 4;

// An operation of one rank, started on an engine whose steps the test runs by hand.
struct Running {
  Running(HostEngine& engine, uint64_t job, OpKind kind) : lane(engine.OpenLane(job)) {
    request.spec.kind = kind;
    if (kind == OpKind::kGradient) request.spec.schedule = {.level = 1, .syncs = 1};
    request.shapes = {{data.size(), data.size(), 0, 1}};
    auto* bytes = reinterpret_cast<std::byte*>(data.data());
    request.memory = {{bytes, bytes}};
    plan.Reset(request.spec, request.shapes, 1, {8, 4096});
    lane->Start(plan, ranks, {0, kSteps});
  }
  bool Finished() const {
    OpStats stats;
    return lane->TryFinish(stats);
  }

  std::array<float, kSteps * 1024> data{};
  Request request;
  std::array<const Request*, 1> ranks = {&request};
  plan::Plan plan;
  std::unique_ptr<plan::Lane> lane;
};

TEST(HostEngineTest, AGatherGoesAheadOfItsOwnJobsGradientsAndOfNoOthers) {
  HostEngine engine(1, [] {});
  const Running gradients(engine, 1, OpKind::kGradient);
  const Running gather(engine, 1, OpKind::kAllGather);
  for (uint64_t step = 0; step < kSteps; ++step) engine.Help();
  EXPECT_TRUE(gather.Finished());
  EXPECT_FALSE(gradients.Finished());

  const Running strangers_gather(engine, 2, OpKind::kAllGather);
  for (uint64_t step = 0; step < kSteps; ++step) engine.Help();
  EXPECT_FALSE(strangers_gather.Finished());
  while (engine.Help()) {
  }
  EXPECT_TRUE(gradients.Finished() && strangers_gather.Finished());
}

}  // namespace
}  // namespace gradbus::engine
