// What operations on GPU memory compute.
#include "tests/gpu/fixture.h"
#include "tests/support/random_ops.h"

namespace gradbus::test {
namespace {

using testing::Each;

// Arrays carved out of one allocation of each kind, as a framework's allocator would.
class Arenas {
 public:
  explicit Arenas(Cuda& cuda) : cuda_(cuda) {
    for (const Allocation kind :
         {Allocation::kPlain, Allocation::kVirtual, Allocation::kPool, Allocation::kPrivateVirtual,
          Allocation::kManaged, Allocation::kUnshared}) {
      arenas_.push_back({cuda.AllocateBytes(8 * kPartBytes, kind)});
    }
  }

  std::unique_ptr<Memory> Allocate(size_t bytes, Random& random) {
    auto& [memory, used] = arenas_[Draw(random, Draw(random, 2) == 0 ? 5 : 1)];
    // Now and then it straddles the next edge between two parts.
    const size_t before_edge = (((used / kPartBytes) + 1) * kPartBytes) - (bytes / 512 * 256);
    if (Draw(random, 40) == 0) used = std::max(used, before_edge);
    if (used + bytes > memory.size()) used = 0;
    const auto carved = memory.subspan(used, bytes);
    used += (bytes + 255) / 256 * 256;
    return std::make_unique<Carved>(cuda_, carved);
  }

 private:
  struct Arena {
    std::span<std::byte> memory;
    size_t used = 0;
  };
  struct Carved final : Memory {
    Carved(Cuda& owner, std::span<std::byte> carved) : cuda(owner), memory(carved) {}
    std::byte* data() override { return memory.data(); }
    void Write(std::span<const std::byte> bytes) override { cuda.Write(memory, bytes); }
    Bytes Read() const override { return cuda.Read(memory); }

    Cuda& cuda;
    std::span<std::byte> memory;
  };

  Cuda& cuda_;
  std::vector<Arena> arenas_;
};

struct Layout {
  bool UsesNccl() const {
    return nodes > 1 || condition == "--always-nccl" || condition == "no-peer-access" ||
           condition == "peers-in-pairs";
  }

  std::string name;
  int ranks;
  int gpus;
  int share;  // Of four.
  // A flag of the daemon's, or a fault of the simulation's.
  std::string condition{};  // NOLINT(readability-redundant-member-init)
  int nodes = 1;
};

class LayoutTest : public GpuTest, public testing::WithParamInterface<Layout> {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    const Layout& layout = GetParam();
    REQUIRE_GPUS(layout.gpus);
    for (int node = 1; node < layout.nodes; ++node) StartDaemon({.node = node});
    // The smallest buffer makes many rounds of a large tensor.
    std::vector<std::string> flags = {"--gpu-buffer-size", Simulated() ? "2MiB" : "256MiB"};
    if (layout.condition.starts_with("--")) {
      flags.push_back(layout.condition);
    } else if (!layout.condition.empty()) {
      REQUIRE_SIMULATION();
      Inject(layout.condition);
    }
    RestartDaemon({.flags = flags});
  }

  void Run(const Body& body) {
    RunTrainers({.ranks = GetParam().ranks, .gpus = GetParam().gpus, .nodes = GetParam().nodes},
                body);
    // Real GPUs may lack peer access.
    if (Simulated() || GetParam().gpus == 1) {
      EXPECT_EQ(CommunicatorsMade() != 0, GetParam().UsesNccl());
    }
  }
};

TEST_P(LayoutTest, RandomOperationsEqualTheReferenceToTheBit) {
  Run([](Trainer& me) {
    Arenas arenas(me.cuda);
    Random random(me.rank());
    const std::array<CUstream, 3> streams = {nullptr, me.stream, me.cuda.NewStream()};
    RandomOpsOptions setting;
    setting.allocate = [&](size_t bytes) { return arenas.Allocate(bytes, random); };
    setting.offset = [&](size_t element_bytes) {
      if (Draw(random, 5) != 0) return size_t{32};
      return (1 + Draw(random, 9)) * (Draw(random, 2) == 0 ? 1 : element_bytes);
    };
    setting.stream = [&] { return streams.at(Draw(random, 2)); };
    setting.exact_sums = GetParam().UsesNccl() || (!Simulated() && GetParam().gpus > 1);
    setting.on_gpu = true;
    RunRandomOps(me.group, setting, GetParam().share, 4);
  });
}

TEST_F(GpuTest, TellsARankWithoutElementsInAScatterWhatToDo) {
  RunTrainers({.ranks = 2}, [](Trainer& me) {
    const auto data = me.cuda.Allocate(1, 0.0F);
    gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
    tensor.input = tensor.output = data.data();
    tensor.count = 1;
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = GRADBUS_SCATTER;
    op.input_type = GRADBUS_FLOAT32;
    op.tensors = &tensor;
    op.tensor_count = 1;
    EXPECT_THAT([&] { me.group.Submit(op).Wait(); },
                FailsWith(GRADBUS_MISMATCH, {0, 1}, "copy one to itself"));
  });
}

// Many tiles to a block, and many rounds of the exchange memory.
TEST_P(LayoutTest, TakesTensorsLargerThanAnyOfItsBuffers) {
  Run([](Trainer& me) {
    const size_t count = Simulated() ? 700'001 : 40'000'001;
    const int ranks = me.group.world_size();
    std::vector<float> values(count);
    double squares = 0;
    for (size_t i = 0; i < count; ++i) values[i] = static_cast<float>(i % 251);
    const auto whole = me.cuda.Allocate(count, 0.0F, Allocation::kVirtual);
    const auto chunk = me.cuda.Allocate(me.group.ChunkSize(count), 0.0F);
    me.cuda.Write(whole, values);
    me.group.AllReduce(whole, GRADBUS_SUM, me.stream);
    const Fence scattered = me.group.ReduceScatter(whole, chunk, GRADBUS_SUM, me.stream);
    me.group.AllGather(chunk, whole, me.stream).Wait();
    for (float& value : values) {
      value *= static_cast<float>(ranks * ranks);
      squares += double{value} * value;
    }
    EXPECT_TRUE(me.cuda.Read(whole) == values);
    EXPECT_EQ(scattered.Result().sum_of_squares, squares);
  });
}

TEST_P(LayoutTest, TakesTheLongestListThatItPromises) {
  Run([](Trainer& me) {
    const auto values = me.cuda.Allocate(8192, 2.0F);
    std::vector<gradbus_tensor> tensors;
    for (float& value : values)
      tensors.push_back({sizeof(gradbus_tensor), &value, &value, 1, 0, 0, nullptr, 0, 0});
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = GRADBUS_ALL_REDUCE;
    op.input_type = GRADBUS_FLOAT32;
    op.reduction = GRADBUS_AVERAGE;
    op.scale = me.group.world_size();
    op.tensors = tensors.data();
    op.tensor_count = tensors.size();
    const double each = 2 * op.scale;
    EXPECT_EQ(me.group.Submit(op).Result().sum_of_squares, 8192 * each * each);
    EXPECT_THAT(me.cuda.Read(values), Each(each));
  });
}

INSTANTIATE_TEST_SUITE_P(Gpus, LayoutTest,
                         testing::Values(Layout{"1RankOn1", 1, 1, 0}, Layout{"2RanksOn1", 2, 1, 1},
                                         Layout{"6RanksOn1", 6, 1, 3},
                                         Layout{"4RanksOn1ByCopies", 4, 1, 2, "--always-copy"},
                                         Layout{"6RanksOn3", 6, 3, 0}, Layout{"8RanksOn8", 8, 8, 1},
                                         Layout{"3RanksOn3WithoutPointers", 3, 3, 2,
                                                "handles-stay-local"},
                                         Layout{"2RanksOn1ByNccl", 2, 1, 0, "--always-nccl"},
                                         Layout{"6RanksOn5ByNccl", 6, 5, 2, "no-peer-access"},
                                         Layout{"4RanksOn4InPairs", 4, 4, 3, "peers-in-pairs"},
                                         Layout{"2RanksOn1AcrossNodes", 2, 1, 2, "", 2},
                                         Layout{"6RanksOn4AcrossNodes", 6, 4, 3, "", 2}),
                         [](const auto& test) { return test.param.name; });

TEST_F(GpuTest, ReplicasAgreeToTheBitWhateverOrderNcclAddsIn) {
  REQUIRE_GPUS(3);
  RestartDaemon({.flags = {"--always-nccl"}});
  RunTrainers({3, 3}, [](Trainer& me) {
    Random random(me.rank());
    std::vector<float> values(5000);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    const auto gradients = me.cuda.Allocate(values.size(), 0.0F);
    me.cuda.Write(gradients, values);
    me.group.AllReduce(gradients).Wait();
    const std::vector<float> mine = me.cuda.Read(gradients);
    std::vector<float> first = mine;
    me.group.Broadcast(first, 0).Wait();
    EXPECT_EQ(mine, first);
    EXPECT_NE(mine, values);
  });
}

TEST_F(GpuTest, GroupsOnOverlappingGpusShareNcclWithoutDeadlock) {
  REQUIRE_GPUS(3);
  RestartDaemon({.flags = {"--always-nccl"}});
  const auto body = [](Trainer& me) {
    const auto data = me.cuda.Allocate(100, me.rank());
    for (int i = 0; i < 20; ++i) me.group.AllReduce(data, GRADBUS_MAX, me.stream);
    me.group.Barrier().Wait();
    EXPECT_THAT(me.cuda.Read(data), Each(me.group.world_size() - 1));
  };
  std::array jobs = {StartTrainers({2, 2, 0, "low"}, body), StartTrainers({2, 2, 1, "high"}, body),
                     StartTrainers({2, 2, 0, "low again"}, body),
                     StartTrainers({3, 3, 0, "all"}, body)};
  for (auto& job : jobs) Finish(job);
  EXPECT_EQ(CommunicatorsMade(), 3);
}

TEST_F(GpuTest, GroupsOnOverlappingGpusShareTheirCopyBuffersWithoutDeadlock) {
  REQUIRE_GPUS(3);
  RestartDaemon({.flags = {"--gpu-buffer-size", "2MiB"}});
  const auto body = [](Trainer& me) {
    constexpr size_t kCount = 200'000;
    const auto data = me.cuda.Allocate(6 * kCount, 1);
    for (size_t i = 0; i < 12; ++i)
      me.group.AllReduce(data.subspan(i % 6 * kCount, kCount), GRADBUS_SUM, me.stream);
    me.group.Barrier().Wait();
    const std::vector<int> expected(data.size(), me.group.world_size() * me.group.world_size());
    EXPECT_TRUE(me.cuda.Read(data) == expected);
  };
  std::array jobs = {StartTrainers({2, 2, 0, "low"}, body), StartTrainers({2, 2, 1, "high"}, body),
                     StartTrainers({3, 3, 0, "all"}, body)};
  for (auto& job : jobs) Finish(job);
}

TEST_F(GpuTest, ManyGroupsOnOneGpuAllGetTheirTurn) {
  RunTrainers({.ranks = 1}, [&](Trainer& me) {
    std::vector<Group> groups;
    std::vector<Fence> fences;
    const auto data = me.cuda.Allocate(9, 3);
    for (size_t i = 0; i < data.size(); ++i) {
      groups.push_back(me.client.Join(ticket(), 0, 1, {.name = std::to_string(i)}));
      groups.back().AllReduce(data.subspan(i, 1), GRADBUS_SUM, me.stream).Wait();
    }
    fences.reserve(data.size());
    me.cuda.Pause(me.stream);
    for (size_t i = 0; i < data.size(); ++i) {
      fences.push_back(groups[i].AllReduce(data.subspan(i, 1), GRADBUS_SUM, me.stream));
    }
    me.cuda.Resume();
    for (const Fence& fence : fences) EXPECT_EQ(fence.Result().sum_of_squares, 9);
  });
}

}  // namespace
}  // namespace gradbus::test
