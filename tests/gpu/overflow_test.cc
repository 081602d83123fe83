// A result that fits is finite, on whichever GPUs the ranks are.
#include <fmt/format.h>

#include "tests/gpu/fixture.h"
#include "tests/support/overflow_cases.h"

namespace gradbus::test {
namespace {

class GpuArray final : public Memory {
 public:
  GpuArray(Cuda& cuda, std::span<std::byte> memory) : cuda_(cuda), memory_(memory) {}

  std::byte* data() override { return memory_.data(); }
  void Write(std::span<const std::byte> bytes) override { cuda_.Write(memory_, bytes); }
  Bytes Read() const override { return cuda_.Read(memory_); }

 private:
  Cuda& cuda_;
  std::span<std::byte> memory_;
};

class GpuOverflowTest : public GpuTest, public testing::WithParamInterface<Job> {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    REQUIRE_GPUS(GetParam().gpus);
    if (GetParam().name == "apart") Inject("no-peer-access");
    for (int node = 1; node < GetParam().nodes; ++node) StartDaemon({.node = node});
  }
};

TEST_P(GpuOverflowTest, AResultThatFitsIsRight) {
  RunTrainers(GetParam(), [](Trainer& me) {
    // No case uses more arrays at once, or larger ones.
    constexpr size_t kArrays = 4;
    constexpr size_t kArrayBytes = 128 << 10;
    const auto memory = me.cuda.AllocateBytes(kArrays * kArrayBytes, Allocation::kPlain);
    size_t made = 0;
    RunOverflowCases(me.group, [&](size_t bytes) {
      return std::make_unique<GpuArray>(me.cuda,
                                        memory.subspan((made++ % kArrays) * kArrayBytes, bytes));
    });
  });
}

TEST_P(GpuOverflowTest, OneGpusLargeSumInALaterRoundIsHeardByAll) {
  RunTrainers(GetParam(), [](Trainer& me) {
    const size_t count = Simulated() ? 700'001 : 40'000'001;
    constexpr float kLarge = 0x1p127F;
    std::vector<float> values(count, 1);
    values[count / 2] = me.rank() < 2 ? kLarge : 0;
    const auto data = me.cuda.Allocate(count, 0.0F, Allocation::kVirtual);
    me.cuda.Write(data, values);
    me.group.AllReduce(data, GRADBUS_AVERAGE).Wait();
    values[count / 2] = kLarge * (2.0F / static_cast<float>(me.group.world_size()));
    EXPECT_TRUE(me.cuda.Read(data) == values);
  });
}

INSTANTIATE_TEST_SUITE_P(Gpus, GpuOverflowTest,
                         testing::Values(Job{4, 1}, Job{4, 4}, Job{7, 1}, Job{7, 3},
                                         Job{4, 2, 0, "apart"}, Job{7, 3, 0, "apart"},
                                         Job{.ranks = 4, .gpus = 1, .nodes = 2},
                                         Job{.ranks = 4, .gpus = 3, .nodes = 2}),
                         [](const auto& test) {
                           return fmt::format("{}RanksOn{}GpusOf{}Nodes{}", test.param.ranks,
                                              test.param.gpus, test.param.nodes,
                                              test.param.name == "apart" ? "Apart" : "");
                         });

}  // namespace
}  // namespace gradbus::test
