// Seeded random operations, from real processes through a real daemon, against the reference.
#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <list>

#include "tests/support/node_test_fixture.h"
#include "tests/support/random_ops.h"

namespace gradbus::test {
namespace {

// Gradbus memory, or ordinary memory.
class HostMemory final : public Memory {
 public:
  HostMemory(const Client& client, size_t bytes, bool shared) {
    if (shared) {
      bytes_ = shared_.emplace(client.Allocate<std::byte>(bytes));
    } else {
      ordinary_.resize(bytes);
      bytes_ = ordinary_;
    }
  }

  std::byte* data() override { return bytes_.data(); }
  void Write(std::span<const std::byte> bytes) override { std::ranges::copy(bytes, data()); }
  Bytes Read() const override { return {bytes_.begin(), bytes_.end()}; }

 private:
  std::optional<Buffer<std::byte>> shared_;
  Bytes ordinary_;
  std::span<std::byte> bytes_;
};

class RandomOpsFixture : public NodeTest {
 protected:
  void RunOn(const std::vector<int>& nodes, int share, bool stage = true) {
    const int world_size = static_cast<int>(nodes.size());
    std::list<Process> trainers;
    for (int rank = 0; rank < world_size; ++rank) {
      trainers.emplace_back([&] {
        const Client client(socket(nodes[rank]));
        Group group = client.Join(ticket(), rank, world_size);
        Random random(rank);
        RandomOpsOptions setting;
        setting.allocate = [&](size_t bytes) {
          return std::make_unique<HostMemory>(client, bytes, !stage || Draw(random, 1) == 0);
        };
        setting.offset = [&](size_t /*element_bytes*/) { return 1 + Draw(random, 70); };
        setting.nodes = nodes;
        RunRandomOps(group, setting, share, 8);
      });
    }
    for (Process& trainer : trainers) EXPECT_EQ(trainer.Join(), 0);
  }
};

class RandomOperationsTest : public RandomOpsFixture, public testing::WithParamInterface<int> {};

TEST_P(RandomOperationsTest, EqualTheReferenceToTheBit) {
  RunOn(std::vector<int>(GetParam()), GetParam() - 1);
}

INSTANTIATE_TEST_SUITE_P(Ranks, RandomOperationsTest, testing::Range(1, 9),
                         testing::PrintToStringParamName());

// A digit for each rank, which is its node. Unless any stages, steps go out of order.
constexpr auto kLayouts = std::to_array<std::pair<std::string_view, bool>>({
    {"01", false},
    {"0011", true},
    {"0001", false},
    {"0101", true},
    {"211", true},  // The ticket's daemon has no rank.
    {"001122", false},
    {"102222", true},
    {"01234", true},
    {"0123450123", false},  // Two levels, with shard groups that straddle subtrees.
});

class AcrossNodesTest : public RandomOpsFixture, public testing::WithParamInterface<int> {};

TEST_P(AcrossNodesTest, RandomOperationsEqualTheReferenceToTheBit) {
  const auto& [layout, stage] = kLayouts.at(GetParam());
  std::vector<int> nodes;
  for (const char digit : layout) nodes.push_back(digit - '0');
  for (int node = 1; node <= std::ranges::max(nodes); ++node) StartDaemon({.node = node});
  std::optional<Process> launcher;
  if (std::ranges::count(nodes, 0) == 0) {
    RestartDaemon({.flags = {"--peer-port", "0"}});
    launcher.emplace([&] {
      const Client client(socket());
      std::ofstream(folder() + "/ticket") << client.CreateTicket() << "\n";
      Linger();
    });
    ASSERT_TRUE(Eventually(
        [&] { return std::getline(std::ifstream(folder() + "/ticket"), ticket_).good(); }));
  }
  RunOn(nodes, GetParam() % 8, stage);
}

INSTANTIATE_TEST_SUITE_P(Layouts, AcrossNodesTest, testing::Range<int>(0, kLayouts.size()),
                         [](const auto& each) {
                           return std::string(kLayouts.at(each.param).first);
                         });

using OverUcxTest = RandomOpsFixture;

TEST_F(OverUcxTest, RandomOperationsEqualTheReferenceToTheBit) {
  for (const int node : {0, 1, 2}) {
    const DaemonOptions options = {.flags = {"--host-transport", "ucx"},
                                   .environment = {{"UCX_TLS", "tcp"}, {"UCX_NET_DEVICES", "lo"}},
                                   .node = node};
    node == 0 ? RestartDaemon(options) : StartDaemon(options);
  }
  RunOn({0, 1, 1, 2}, 3);
}

using OperationsTest = NodeTest;

TEST_F(OperationsTest, EachOperationReadsWhatTheOneBeforeWrote) {
  std::vector<Rank> ranks = JoinAll(2);
  for (const size_t count : {3, 50'001}) {
    std::vector<int> ordinary(count, 1);
    Buffer<int> shared = ranks[1].client.Allocate<int>(count);
    std::ranges::fill(shared, 2);
    const auto chain = [&](Group& group, std::span<int> data) {
      const auto chunk = data.subspan(group.rank() * ((count + 1) / 2), group.ChunkSize(count));
      group.AllReduce(data);
      group.AllReduce(data);
      group.ReduceScatter(data, chunk);
      return group.AllGather(chunk, data);
    };
    const Fence first = chain(ranks[0].group, ordinary);
    chain(ranks[1].group, shared).Wait();
    first.Wait();
    EXPECT_THAT(ordinary, testing::Each(12));
    EXPECT_THAT(std::span(shared), testing::Each(12));
  }
}

TEST_F(OperationsTest, NoRankWaitsForAnothersNextCall) {
  std::vector<Rank> ranks = JoinAll(2);
  // Up to eight steps are the submitter's to stage, and more a thread's.
  for (size_t steps = 1; steps <= 10; ++steps) {
    std::vector<int> elsewhere(steps * kChunkBytes / sizeof(int), 1);
    std::vector<int> waiting = elsewhere;
    const Fence late = ranks[0].group.AllReduce(std::span(elsewhere));
    ranks[1].group.AllReduce(std::span(waiting)).Wait();
    EXPECT_THAT(waiting, testing::Each(2));
    late.Wait();
    EXPECT_THAT(elsewhere, testing::Each(2));
  }
}

TEST_F(OperationsTest, ResultsThatGoRoundTheCacheArriveWhole) {
  RestartDaemon({.chunk_bytes = size_t{256} << 10});
  std::vector<Rank> ranks = JoinAll(2);
  // With the odd count, the second chunk is not aligned.
  for (const size_t chunk : {size_t{1} << 21, (size_t{1} << 21) + 3}) {
    std::vector<float> expected(2 * chunk);
    std::vector<Buffer<float>> wholes;
    std::vector<Buffer<float>> parts;
    std::vector<Fence> fences;
    for (size_t i = 0; i < expected.size(); ++i) expected[i] = static_cast<float>(i % 1009);
    for (Rank& rank : ranks) {
      const std::span whole(wholes.emplace_back(rank.client.Allocate<float>(2 * chunk)));
      const std::span part(parts.emplace_back(rank.client.Allocate<float>(chunk)));
      std::ranges::transform(expected, whole.begin(), [](float value) { return value / 2; });
      rank.group.ReduceScatter(whole, part);
      fences.push_back(rank.group.AllGather(part, whole));
    }
    for (const Fence& fence : fences) fence.Wait();
    for (const Buffer<float>& whole : wholes) {
      EXPECT_EQ(std::memcmp(whole.data(), expected.data(), expected.size() * sizeof(float)), 0);
    }
  }
}

TEST_F(OperationsTest, TheSumOfSquaresIgnoresThreadsAndWhereMemoryLies) {
  const auto measure = [&](bool staged) {
    std::vector<Rank> ranks = JoinAll(1);
    Buffer<float> shared = ranks[0].client.Allocate<float>(400'001);
    for (size_t i = 0; i < shared.size(); ++i) shared[i] = 1 / static_cast<float>(1 + (i % 977));
    std::vector<float> ordinary(shared.begin(), shared.end());
    return ranks[0].group.AllReduce(staged ? ordinary : std::span(shared)).Result().sum_of_squares;
  };
  const double first = measure(false);
  EXPECT_EQ(measure(true), first);
  RestartDaemon({.threads = 1});
  EXPECT_EQ(measure(false), first);
}

TEST_F(OperationsTest, GroupsNeverWaitForEachOther) {
  std::vector<Rank> stalled = JoinAll(2, {.name = "stalled"});
  std::vector<Rank> busy = JoinAll(2, {.name = "busy"});
  const Fence never = stalled[0].group.Barrier();
  const Fence soon = busy[0].group.Barrier();
  busy[1].group.Barrier().Wait();
  soon.Wait();
  EXPECT_FALSE(never.Test());
}

TEST_F(OperationsTest, TakesTheLongestListThatItPromises) {
  std::vector<Rank> ranks = JoinAll(1);
  std::vector<float> values(8192, 2);
  std::vector<gradbus_tensor> tensors;
  tensors.reserve(values.size());
  for (float& value : values)
    tensors.push_back({sizeof(gradbus_tensor), &value, &value, 1, 0, 0, nullptr, 0, 0});
  gradbus_op op = GRADBUS_OP_INIT;
  op.kind = GRADBUS_ALL_REDUCE;
  op.input_type = GRADBUS_FLOAT32;
  op.scale = 2;
  op.tensors = tensors.data();
  op.tensor_count = tensors.size();
  // Often enough to go round the ring.
  for (int i = 0; i < 5; ++i) ranks[0].group.Submit(op).Wait();
  EXPECT_THAT(values, testing::Each(64));
}

}  // namespace
}  // namespace gradbus::test
