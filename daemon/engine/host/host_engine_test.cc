#include "daemon/engine/host/host_engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <list>
#include <vector>

namespace gradbus::engine {
namespace {

constexpr uint64_t kSteps = 4;

// An operation of one rank, started on an engine whose steps the test runs by hand.
struct Running {
  Running(HostEngine& engine, const plan::Tenant& owner, OpKind kind = OpKind::kAllReduce)
      : tenant(owner), executor(engine.CreateExecutor()) {
    request.spec.kind = kind;
    if (kind == OpKind::kGradient) request.spec.schedule = {.level = 1, .syncs = 1};
    request.shapes = {{data.size(), data.size(), 0, 1}};
    auto* bytes = reinterpret_cast<std::byte*>(data.data());
    request.memory = {{bytes, bytes}};
    plan.Reset(request.spec, request.shapes, 1, {8, 4096});
    Start();
  }
  void Start() const {
    executor->Start({&plan, tenant, {}, ranks});
    Finished();
  }
  bool Finished() const {
    OpStats stats;
    return executor->Run(kSteps, stats).done;
  }

  std::array<float, kSteps * 1024> data{};
  Request request;
  std::array<const Request*, 1> ranks = {&request};
  plan::Plan plan;
  plan::Tenant tenant;
  std::unique_ptr<GroupExecutor> executor;
};

TEST(HostEngineTest, AGatherGoesAheadOfItsOwnJobsGradientsAndOfNoOthers) {
  HostEngine engine(1, [] {});
  const Running gradients(engine, {.job = 1}, OpKind::kGradient);
  const Running gather(engine, {.job = 1}, OpKind::kAllGather);
  for (uint64_t step = 0; step < kSteps; ++step) engine.Help();
  EXPECT_TRUE(gather.Finished());
  EXPECT_FALSE(gradients.Finished());

  while (engine.Help()) {
  }
  const Running later_gradients(engine, {.job = 2}, OpKind::kGradient);
  const Running strangers_gather(engine, {.job = 3}, OpKind::kAllGather);
  for (uint64_t step = 0; step < kSteps; ++step) engine.Help();
  EXPECT_FALSE(strangers_gather.Finished());
}

// Keeps an executor of each tenant busy, and returns the parts of the engine's time that they get.
std::vector<double> Shares(const std::vector<plan::Tenant>& tenants) {
  constexpr int kTurns = 4000;
  HostEngine engine(1, [] {});
  std::list<Running> operations;
  for (const plan::Tenant& tenant : tenants) operations.emplace_back(engine, tenant);
  std::vector<double> shares(tenants.size());
  for (int turn = 0; turn < kTurns; ++turn) {
    engine.Help();
    auto share = shares.begin();
    for (Running& operation : operations) {
      if (operation.Finished()) {
        *share += double{kSteps} / kTurns;
        operation.Start();
      }
      ++share;
    }
  }
  while (engine.Help()) {
  }
  return shares;
}

auto Near(const std::vector<double>& shares) {
  return testing::Pointwise(testing::DoubleNear(0.01), shares);
}

TEST(HostEngineTest, AUsersJobsShareByWeight) {
  EXPECT_THAT(Shares({{0, 1, 100}, {0, 2, 300}}), Near({0.25, 0.75}));
}

TEST(HostEngineTest, AJobGainsNothingByMoreGroups) {
  EXPECT_THAT(Shares({{0, 1}, {0, 2}, {0, 2}}), Near({0.5, 0.25, 0.25}));
}

TEST(HostEngineTest, AUserGainsNothingByMoreJobsOrByWeight) {
  EXPECT_THAT(Shares({{0, 1, 1}, {7, 2, 10000}, {7, 3, 10000}}), Near({0.5, 0.25, 0.25}));
}

}  // namespace
}  // namespace gradbus::engine
