// Where the engine's threads run, on machines that the tests describe.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <fstream>
#include <map>
#include <thread>

#include "daemon/engine/host/host_engine.h"

namespace gradbus::engine {
namespace {

using testing::Each;
using testing::ElementsAre;

cpu_set_t CpusBelow(int end) {
  cpu_set_t cpus{};
  for (int cpu = 0; cpu < end; ++cpu) CPU_SET(cpu, &cpus);
  return cpus;
}

// `lists` has the content of each node's cpulist, by the node's folder.
NumaTopology Describe(const std::map<std::string, std::string>& lists, const cpu_set_t& allowed) {
  const std::filesystem::path root = std::filesystem::path(testing::TempDir()) / "machine";
  std::filesystem::remove_all(root);
  for (const auto& [name, list] : lists) {
    const std::filesystem::path folder = root / "sys/devices/system/node" / name;
    std::filesystem::create_directories(folder);
    std::ofstream(folder / "cpulist") << list << "\n";
  }
  return {root, allowed};
}

TEST(NumaTest, OnlyNodesWithAllowedCpusCountAndThreadsSpreadByTheirSize) {
  const NumaTopology topology =
      Describe({{"node0", "0-3,8-11"}, {"node1", ""}, {"node2", "4-7,12-15"}, {"node10", "16"}},
               CpusBelow(12));
  ASSERT_EQ(topology.nodes(), 2);
  EXPECT_EQ(CPU_COUNT(&topology.CpusOf(0)), 8);
  EXPECT_THAT(topology.Spread(6), ElementsAre(0, 1, 0, 0, 1, 0));
  EXPECT_EQ(Describe({}, CpusBelow(4)).nodes(), 1);
}

TEST(NumaTest, WorkGoesToTheNodesThatHoldMostOfItsMemory) {
  const NumaTopology topology =
      Describe({{"node0", "0-3"}, {"node1", "4-7"}, {"node2", "8-11"}}, CpusBelow(12));
  const auto nearest = [&](std::vector<int> cpus) { return topology.Nearest(cpus).to_ulong(); };
  EXPECT_EQ(nearest({4, 5}), 0b010);
  EXPECT_EQ(nearest({0, 1, 8, 9}), 0b101);
  EXPECT_EQ(nearest({0, 1, 2, 4}), 0b001);
  EXPECT_EQ(nearest({-1, 99, 1 << 30}), 0b111);
}

TEST(NumaTest, OnlyTheHelpersOfThoseNodesRunABatch) {
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof(allowed), &allowed), 0);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  if (cpus.size() < 2) GTEST_SKIP() << "needs two CPUs";

  struct Recorder final : HostEngine::Batch {
    bool RunTask(uint64_t task) override {
      seen[task] = sched_getcpu();
      return --left == 0;
    }
    double TrafficOf(uint64_t /*task*/) const override { return 1; }

    std::vector<int> seen = std::vector<int>(200);
    std::atomic<size_t> left = seen.size();
  };
  HostEngine engine(
      5, [] {},
      Describe({{"node0", std::to_string(cpus[0])}, {"node1", std::to_string(cpus[1])}}, allowed));
  for (const int cpu : {cpus[1], cpus[0]}) {
    Request request;
    request.cpu = cpu;
    const std::array<const Request*, 1> requests = {&request};
    Recorder batch;
    batch.nodes = engine.NodesFor({nullptr, {}, {}, requests});
    engine.Submit(batch, batch.seen.size());
    while (batch.left != 0) std::this_thread::yield();
    EXPECT_THAT(batch.seen, Each(cpu));
  }
}

}  // namespace
}  // namespace gradbus::engine
