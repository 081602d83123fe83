// Calls that the library refuses on the spot. None of them may harm the group.
#include <cmath>

#include "tests/support/node_test_fixture.h"

namespace gradbus::test {
namespace {

class ArgumentsTest : public NodeTest {
 protected:
  void SetUp() override {
    NodeTest::SetUp();
    ranks = JoinAll(2);
  }
  void TearDown() override {
    ranks.at(0).group.Barrier();
    ranks.at(1).group.Barrier().Wait();
    ranks.clear();
    NodeTest::TearDown();
  }

  // Submits a valid all-reduce of two tensors after `spoil` has had its way with it.
  void ExpectRefusal(const std::function<void(gradbus_op&, gradbus_tensor*)>& spoil,
                     const std::string& text, gradbus_status status = GRADBUS_INVALID_ARGUMENT) {
    std::array<gradbus_tensor, 2> tensors = {{
        {sizeof(gradbus_tensor), At(0), At(100), 10, 0, 0, nullptr, 0, 0},
        {sizeof(gradbus_tensor), At(200), At(300), 10, 0, 0, nullptr, 0, 0},
    }};
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = GRADBUS_ALL_REDUCE;
    op.input_type = GRADBUS_FLOAT32;
    op.tensors = tensors.data();
    op.tensor_count = tensors.size();
    spoil(op, tensors.data());
    EXPECT_THAT([&] { ranks[1].group.Submit(op); }, FailsWith(status, {1}, text));
  }

  float* At(size_t index) { return &memory.at(index); }

  std::vector<Rank> ranks;
  std::array<float, 400> memory{};
};

TEST_F(ArgumentsTest, RefusesUnknownValues) {
  ExpectRefusal([](auto& op, auto*) { op.kind = 0; }, "rank 1 of group \"world\": the kind");
  ExpectRefusal([](auto& op, auto*) { op.reduction = 8; }, "the reduction is 8");
  ExpectRefusal([](auto& op, auto*) { op.reduction = GRADBUS_XOR; }, "is bitwise, but got float32");
  ExpectRefusal([](auto& op, auto* t) { op.kind = GRADBUS_SCATTER, t[0].source = 2; },
                "the source is 2");
  ExpectRefusal([](auto& op, auto*) { op.input_type = 0; }, "the input type is 0");
  ExpectRefusal([](auto& op, auto*) { op.output_type = 15; }, "the output type is 15");
  ExpectRefusal([](auto& op, auto*) { op.scale = NAN; }, "must be a finite number");
}

TEST_F(ArgumentsTest, RefusesEveryCastFromOrToAnInteger) {
  for (uint32_t from = GRADBUS_FLOAT32; from <= GRADBUS_UINT64; ++from) {
    for (uint32_t to = GRADBUS_FLOAT32; to <= GRADBUS_UINT64; ++to) {
      if (from == to || std::max(from, to) <= GRADBUS_FLOAT64) continue;
      ExpectRefusal([&](auto& op, auto*) { op.input_type = from, op.output_type = to; },
                    "cannot cast");
      ExpectRefusal([&](auto& op, auto*) { op.input_type = from, op.reduce_type = to; },
                    "cannot cast");
    }
  }
}

TEST_F(ArgumentsTest, RefusesFieldsThatTheOperationWouldIgnore) {
  ExpectRefusal([](auto& op, auto*) { op.input_type = GRADBUS_INT32, op.scale = 2; },
                "int32 cannot be scaled by 2");
  ExpectRefusal([](auto& op, auto*) { op.kind = GRADBUS_ALL_GATHER, op.scale = 2; },
                "all-gather reduces nothing");
  ExpectRefusal([](auto& op, auto*) { op.root = 1; }, "all-reduce has no root");
  ExpectRefusal([](auto&, auto* t) { t[1].chunk = 5; }, "tensor 1: an all-reduce has no chunks");
  ExpectRefusal([](auto& op, auto*) { op.kind = GRADBUS_BARRIER; }, "a barrier takes no tensors");
}

TEST_F(ArgumentsTest, RefusesImpossibleShapes) {
  ExpectRefusal([](auto& op, auto*) { op.kind = GRADBUS_BROADCAST, op.root = -1; },
                "the root is -1, but the group has ranks 0 to 1");
  ExpectRefusal([](auto& op, auto* t) { op.kind = GRADBUS_ALL_GATHER, t[0].first_rank = 2; },
                "the first rank is 2");
  ExpectRefusal([](auto& op, auto* t) { op.kind = GRADBUS_REDUCE_SCATTER, t[0].chunk = 4; },
                "2 chunks of 4 elements cannot hold its 10; use chunks of 5");
  ExpectRefusal([](auto&, auto* t) { t[1].count = UINT64_MAX; }, "one operation holds at most");
  ExpectRefusal([](auto& op, auto*) { op.tensor_count = 8193; }, "more than the 8192",
                GRADBUS_RESOURCE_EXHAUSTED);
}

TEST_F(ArgumentsTest, RefusesMissingPointersAndUninitializedStructs) {
  ExpectRefusal([](auto&, auto* t) { t[1].output = nullptr; }, "tensor 1: the output is NULL");
  ExpectRefusal([](auto& op, auto*) { op.tensors = nullptr; }, "the gradbus_tensor is NULL");
  ExpectRefusal([](auto& op, auto*) { op.size = 0; }, "begin it with its _INIT macro");
  ExpectRefusal([](auto&, auto* t) { t[1].size = 0; }, "begin it with its _INIT macro");
  EXPECT_EQ(gradbus_barrier(ranks[0].group.get(), nullptr), GRADBUS_INVALID_ARGUMENT);
  EXPECT_EQ(gradbus_test(nullptr, 1), GRADBUS_INVALID_ARGUMENT);
  EXPECT_THAT(WaitingFor({ranks[0].group.get(), 99}),
              FailsWith(GRADBUS_INVALID_ARGUMENT, {}, "99 is no fence"));
}

TEST_F(ArgumentsTest, NamesAnOverlap) {
  ExpectRefusal([&](auto&, auto* t) { t[0].output = At(3); },
                "the input of tensor 0 and the output of tensor 0 overlap by 28 bytes");
  ExpectRefusal([&](auto&, auto* t) { t[1].input = At(109); },
                "the output of tensor 0 and the input of tensor 1 overlap by 4 bytes");
  ExpectRefusal([&](auto&, auto* t) { t[1].output = At(101); },
                "the output of tensor 0 and the output of tensor 1 overlap by 36 bytes");
  ExpectRefusal([&](auto& op, auto* t) { op.output_type = GRADBUS_FLOAT16, t[0].output = At(0); },
                "overlap by 20 bytes");
  // Rank 1's chunk is the second half.
  ExpectRefusal([&](auto& op, auto* t) { op.kind = GRADBUS_REDUCE_SCATTER, t[0].output = At(0); },
                "overlap by 20 bytes");
}

TEST_F(ArgumentsTest, RefusesAStructThatIsTooShort) {
  ExpectRefusal([](auto& op, auto*) { op.size = 64; }, "the gradbus_op states a size of 64");
  ExpectRefusal([](auto&, auto* t) { t[0].size = 48; }, "the gradbus_tensor states a size of 48");
}

TEST_F(ArgumentsTest, AGradientsArgumentsNameThemselves) {
  const auto expect = [&](auto spoil, const char* text) {
    ExpectRefusal(
        [&](gradbus_op& op, gradbus_tensor* tensors) {
          op.kind = GRADBUS_REDUCE_GRADIENT;
          spoil(op, tensors);
        },
        text);
  };
  expect([](auto& op, auto*) { op.level = 260; }, "the level is 260; it must be 1, 2 or 3");
  expect([](auto& op, auto*) { op.flags = 4; }, "the flags are 4");
  expect([](auto& op, auto*) { op.flags = GRADBUS_NO_SYNC; }, "would be lost");
  expect([](auto& op, auto*) { op.flags = GRADBUS_ACCUMULATE; }, "the accumulator is NULL");
  expect([](auto& op, auto*) { op.reduction = GRADBUS_MAX; }, "but got max of float32");
  expect([](auto& op, auto*) { op.input_type = GRADBUS_INT32; }, "but got sum of int32");
  expect([](auto&, auto* t) { t[1].shard_size = 3; },
         "the shard size is 3, which does not divide the 2");
  expect([](auto&, auto* t) { t[1].shard_size = -1; }, "the shard size is -1");
  expect([](auto&, auto* t) { t[1].first_rank = 1; }, "shards begin at rank 0");
  expect([&](auto&, auto* t) { t[0].accumulator = At(50); }, "set GRADBUS_ACCUMULATE");
  expect(
      [&](auto& op, auto* t) {
        op.flags = GRADBUS_ACCUMULATE;
        t[0].accumulator = At(50);
        t[1].accumulator = At(53);
      },
      "the accumulator of tensor 0 and the accumulator of tensor 1 overlap");
  ExpectRefusal([](auto& op, auto*) { op.level = 2; }, "all-reduce has no level");
  ExpectRefusal([](auto&, auto* t) { t[0].shard_size = 1; }, "all-reduce has no shard size");
}

TEST_F(ArgumentsTest, AStreamWithoutCudaIsRefused) {
  ExpectRefusal([](auto& op, auto*) { op.stream = &op; }, "has loaded no CUDA driver");
}

TEST_F(ArgumentsTest, TakesANewerHeadersStructsUnlessTheyUseANewField) {
  struct Newer {
    gradbus_tensor known;
    uint64_t added;
  };
  std::array<Newer, 2> tensors = {{{{sizeof(Newer), At(0), At(1), 1, 0, 0, nullptr, 0, 0}, 0},
                                   {{sizeof(Newer), At(0), At(2), 1, 0, 0, nullptr, 0, 0}, 0}}};
  memory[0] = 7;
  gradbus_op op = GRADBUS_OP_INIT;
  op.kind = GRADBUS_ALL_REDUCE;
  op.input_type = GRADBUS_FLOAT32;
  op.tensors = &tensors[0].known;
  op.tensor_count = 2;
  Group alone = Join(0, 1, {.name = "alone"});
  alone.Submit(op).Wait();
  EXPECT_EQ(memory[2], 7);
  tensors[1].added = 1;
  EXPECT_THAT([&] { alone.Submit(op); },
              FailsWith(GRADBUS_UNSUPPORTED, {0}, "upgrade the library"));
}

TEST_F(ArgumentsTest, AChunkOfInvalidArgumentsIsEmpty) {
  EXPECT_THAT(gradbus_chunk(10, 4, 7), testing::FieldsAre(9, 10));
  EXPECT_THAT(gradbus_chunk(10, 0, 0), testing::FieldsAre(0, 0));
  EXPECT_THAT(gradbus_chunk(10, 4, -1), testing::FieldsAre(0, 0));
}

TEST_F(ArgumentsTest, AGenerationsFencesExcludeThoseOfTheNext) {
  Group alone = Join(0, 1, {.name = "alone"});
  gradbus_fence before = 0;
  gradbus_fence after = 0;
  Check(gradbus_barrier(alone.get(), &before));
  alone.Rejoin();
  Check(gradbus_barrier(alone.get(), &after));
  EXPECT_LE(gradbus_generation_fences(before).begin, before);
  EXPECT_LT(before, gradbus_generation_fences(before).end);
  EXPECT_LE(gradbus_generation_fences(before).end, gradbus_generation_fences(after).begin);
}

TEST_F(ArgumentsTest, PooledMemoryIsReusedIfItFitsAndFreedIfItStaysIdle) {
  gradbus_client* client = ranks[0].client.get();
  const auto allocate = [&](size_t bytes) {
    void* block = nullptr;
    Check(gradbus_alloc_pooled(client, bytes, &block));
    return static_cast<char*>(block);
  };
  char* first = allocate(1000);
  *first = 7;
  Check(gradbus_free(client, first));
  EXPECT_EQ(gradbus_free(client, first), GRADBUS_INVALID_ARGUMENT);
  EXPECT_NE(allocate(1001), first);
  EXPECT_NE(allocate(700), first);
  ASSERT_EQ(allocate(900), first);
  EXPECT_EQ(*first, 7);
  EXPECT_NE(allocate(900), first);

  Check(gradbus_free(client, first));
  for (int i = 0; i < 1024; ++i) Check(gradbus_free(client, allocate(1)));
  EXPECT_EQ(*allocate(1000), 0);
}

TEST_F(ArgumentsTest, RefusesBadJoins) {
  const auto refused = [](const char* text) {
    return FailsWith(GRADBUS_INVALID_ARGUMENT, {}, text);
  };
  EXPECT_THAT([&] { Join(2, 2); },
              refused("the rank is 2, but a world size of 2 has ranks 0 to 1"));
  EXPECT_THAT([&] { Join(0, 16385); }, refused("a group has 1 to 16384 ranks"));
  EXPECT_THAT([&] { Join(0, 1, {.name = std::string(256, 'x')}); }, refused("shorten it to 255"));
  EXPECT_THAT([&] { Join(0, 1, {.job_name = "\xff"}); }, refused(R"("\xff" is not UTF-8)"));
  const Client& client = ranks[0].client;
  EXPECT_THAT([&] { client.Join(ticket().substr(1), 0, 1); }, refused("not one that gradbus made"));
  std::string foreign = ticket();
  foreign[5] = foreign[5] == '0' ? '1' : '0';
  EXPECT_THAT([&] { client.Join(foreign, 0, 1); },
              refused("on another node, at the loopback address"));
  const std::string hostless = ticket().substr(0, ticket().find('@') + 1);
  EXPECT_THAT([&] { client.Join(hostless, 0, 1); }, refused("not one that gradbus made"));
  EXPECT_THAT(
      [&] {
        Client(socket()).Join(hostless.substr(0, 21) + std::string(32, '0') + "@127.0.0.1:22", 0,
                              1);
      },
      refused("the ticket names port 22"));
}

TEST_F(ArgumentsTest, TakesATicketAsAFileOrAShellDeliversIt) {
  std::string shouted = " " + ticket() + "\r\n";
  for (char& c : shouted) c = static_cast<char>(std::toupper(c));
  // Only the same secret leads to the group in which this rank is taken.
  EXPECT_THAT([&] { ranks[0].client.Join(shouted, 0, 2); },
              FailsWith(GRADBUS_MISMATCH, {0}, "both claim rank 0"));
}

TEST_F(ArgumentsTest, RefusesBadAllocations) {
  EXPECT_THAT([&] { ranks[0].client.Allocate<float>(size_t{1} << 50); },
              FailsWith(GRADBUS_RESOURCE_EXHAUSTED, {}, "the machine has"));
  EXPECT_THAT([&] { Check(gradbus_free(ranks[0].client.get(), At(0))); },
              FailsWith(GRADBUS_INVALID_ARGUMENT, {}, "is no allocation of this client's"));
}

TEST_F(ArgumentsTest, RefusesTheAllocationPastTheLimitUntilOneIsFreed) {
  const Client& client = ranks[0].client;
  std::vector<Buffer<char>> held;
  while (held.size() < 16384) held.push_back(client.Allocate<char>(1));
  EXPECT_THAT([&] { client.Allocate<char>(1); },
              FailsWith(GRADBUS_RESOURCE_EXHAUSTED, {}, "may hold 16384 allocations"));
  held.pop_back();
  EXPECT_EQ(client.Allocate<char>(1)[0], 0);
}

TEST_F(ArgumentsTest, TheWrapperChecksSizes) {
  const std::span all(memory);
  EXPECT_THAT([&] { ranks[1].group.ReduceScatter(all.first(5), all.last(3)); },
              testing::ThrowsMessage<std::invalid_argument>(
                  testing::HasSubstr("rank 1: the chunk has 3 elements, but must have 2")));
}

}  // namespace
}  // namespace gradbus::test
