// A client that misbehaves harms its own job and no other.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <random>

#include "tests/support/node_test_fixture.h"
#include "tests/support/raw_client.h"

namespace gradbus::test {
namespace {

using testing::Each;
using testing::HasSubstr;

constexpr uint64_t kBuffer = 7;

// Rank 1 of two, with one buffer of ones.
struct Rogue {
  Rogue(const std::string& socket, const std::string& ticket, size_t count)
      : client(socket),
        file(shm::Segment::CreateFile("buffer", count * sizeof(float))),
        segment(file.get()),
        data(reinterpret_cast<float*>(segment.data()), count),
        channel((client.Greet(), client.Join(ticket))) {
    std::ranges::fill(data, 1);
    shm::Import import;
    import.buffer = kBuffer;
    EXPECT_EQ(client.ErrorFrom(import, file.get()), "");
  }

  void SubmitAllReduce(uint64_t buffer = kBuffer) const {
    shm::OpDescriptor op;
    op.spec.kind = OpKind::kAllReduce;
    op.tensor_count = 1;
    channel.WriteSlot(0, op);
    channel.WriteSlot(
        1, shm::TensorDescriptor{.count = data.size(), .input = {buffer}, .output = {buffer}});
    client.Publish(channel, 2);
  }

  RawClient client;
  UniqueFd file;
  shm::Segment segment;
  std::span<float> data;
  shm::Channel channel;
};

class IsolationTest : public NodeTest {
 protected:
  static void ExpectSums(std::vector<Rank>& ranks, int times) {
    Buffer<int> shared = ranks[0].client.Allocate<int>(3000);
    std::vector<int> ordinary(3000);
    for (int i = 0; i < times; ++i) {
      std::ranges::fill(shared, i);
      std::ranges::fill(ordinary, 1);
      const Fence fence = ranks[0].group.AllReduce(shared);
      ranks[1].group.AllReduce(ordinary).Wait();
      fence.Wait();
      ASSERT_EQ(std::ranges::count(ordinary, i + 1), 3000);
    }
  }
};

TEST_F(IsolationTest, GarbageAllOverAChannel) {
  std::vector<Rank> bystanders = JoinAll(2, {.name = "bystanders"});
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 20; ++round) {
    const Rogue rogue(socket(), ticket(), 16);
    Group peer = Join(0, 2);
    const Fence fence = peer.Barrier();
    auto* words = reinterpret_cast<uint64_t*>(&rogue.channel.header());
    // Backwards, so that the count of slots comes last. Small numbers get furthest.
    for (size_t word = 1024; word-- > 1;) words[word] = random() >> (random() % 64);
    rogue.client.Publish(rogue.channel, 1 + (random() % 64));
    EXPECT_THAT(WaitingFor(fence), FailsWith(GRADBUS_INVALID_ARGUMENT, {1}, "rank 1"));
    ExpectSums(bystanders, 1);
  }
}

TEST_F(IsolationTest, ADescriptorThatIsRewrittenAfterItWasChecked) {
  Rogue rogue(socket(), ticket(), 16);
  Group peer = Join(0, 2);
  rogue.SubmitAllReduce();
  rogue.client.AwaitTurn();
  rogue.channel.WriteSlot(
      1, shm::TensorDescriptor{.count = 1 << 30, .input = {kBuffer, 1 << 30}, .output = {}});
  std::vector<float> data(16, 2);
  peer.AllReduce(data).Wait();
  EXPECT_THAT(data, Each(3));
}

TEST_F(IsolationTest, ASegmentCannotBeTruncatedAndAHoleReadsAsZeros) {
  Rogue rogue(socket(), ticket(), 4096);
  Group peer = Join(0, 2);
  rogue.SubmitAllReduce();
  rogue.client.AwaitTurn();
  EXPECT_EQ(ftruncate(rogue.file.get(), 0), -1);
  ASSERT_EQ(fallocate(rogue.file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1 << 20), 0);
  std::vector<float> data(4096, 2);
  peer.AllReduce(data).Wait();
  EXPECT_THAT(data, Each(2));
}

TEST_F(IsolationTest, AnotherClientsNumbersMeanNothing) {
  std::vector<Rank> bystanders = JoinAll(2, {.name = "bystanders"});
  // The library numbers its buffers and its channels from 1.
  const Buffer<float> secret = bystanders[0].client.Allocate<float>(16);
  Rogue rogue(socket(), ticket(), 16);
  Group peer = Join(0, 2);
  std::vector<float> data(16);
  const Fence fence = peer.AllReduce(data);
  rogue.SubmitAllReduce(/*buffer=*/1);
  EXPECT_THAT(WaitingFor(fence), FailsWith(GRADBUS_OUT_OF_RANGE, {1}, "in no buffer"));
  shm::Abort abort;
  abort.channel = 1;
  EXPECT_THAT(rogue.client.ErrorFrom(abort), HasSubstr("this client has no channel number 1"));
  ExpectSums(bystanders, 1);
}

TEST_F(IsolationTest, AFloodOfMessagesRingsAndConnections) {
  const Milestone flooding;
  const Process flood([&] {
    RawClient raw(socket());
    raw.Greet();
    for (flooding.Reach();;) {
      for (int i = 0; i < 16; ++i) shm::Send(raw.socket(), shm::Release());
      eventfd_write(raw.doorbell(), 1);
      shm::ConnectSocket(socket(), SOCK_SEQPACKET);
    }
  });
  std::vector<Rank> bystanders = JoinAll(2);
  flooding.Await();
  ExpectSums(bystanders, 50);
}

TEST_F(IsolationTest, AClientThatStopsReadingIsDroppedAndNamed) {
  const Rogue rogue(socket(), ticket(), 16);
  Group peer = Join(0, 2);
  const Fence fence = peer.Barrier();
  EXPECT_TRUE(Eventually(
      [&] { return shm::Send(rogue.client.socket(), shm::Import()) == shm::Transfer::kClosed; }));
  EXPECT_THAT(WaitingFor(fence), FailsWith(GRADBUS_RANK_LOST, {1}, "stopped reading"));
}

// The rogue stages one step of many and no more, so the operation stops in its middle.
TEST_F(IsolationTest, APeerThatStopsHalfWayLeavesItSaidWhatMayBeWritten) {
  constexpr size_t kCount = 10'000;
  for (const bool accumulates : {false, true}) {
    auto rogue = std::make_optional<Rogue>(socket(), ticket(), 1);
    const Client client(socket());
    Group peer = client.Join(ticket(), 0, 2);
    shm::OpDescriptor head;
    head.spec.kind = OpKind::kGradient;
    head.spec.schedule = {.level = 1, .accumulates = accumulates, .syncs = !accumulates};
    head.tensor_count = 1;
    rogue->channel.WriteSlot(0, head);
    rogue->channel.WriteSlot(1, shm::TensorDescriptor::Of({kCount, kCount, 0, 1}));
    rogue->channel.WriteSlot(2, shm::AccumulatorDescriptor());
    rogue->channel.header().steps_staged = 1;
    rogue->client.Publish(rogue->channel, shm::SlotsOf(head.spec, 1));

    const Buffer<float> input = client.Allocate<float>(kCount);
    const Buffer<float> written = client.Allocate<float>(kCount);
    std::ranges::fill(input, 1);
    gradbus_tensor tensor = {
        sizeof(tensor), input.data(), written.data(), kCount, 0, 0, nullptr, 1, 0};
    if (accumulates) std::swap(tensor.output, tensor.accumulator);
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = GRADBUS_REDUCE_GRADIENT;
    op.input_type = GRADBUS_FLOAT32;
    op.flags = accumulates ? GRADBUS_ACCUMULATE | GRADBUS_NO_SYNC : 0;
    op.tensors = &tensor;
    op.tensor_count = 1;
    const Fence running = peer.Submit(op);
    const Fence behind = peer.Barrier();
    ASSERT_TRUE(
        Eventually([&] { return rogue->channel.header().steps_finished == 1 || running.Test(); }));
    rogue.reset();

    const std::string what = accumulates ? "accumulators" : "outputs";
    EXPECT_THAT(WaitingFor(running),
                Touches(accumulates ? GRADBUS_TOUCHED_ACCUMULATORS : GRADBUS_TOUCHED_OUTPUTS,
                        "this operation's " + what + " may be partly written"));
    EXPECT_THAT(WaitingFor(behind),
                Touches(GRADBUS_TOUCHED_EARLIER, "the " + what + " of operation 1 may be"));
    EXPECT_EQ(written[0], 1);
    EXPECT_EQ(written[kCount - 1], 0);
  }
}

}  // namespace
}  // namespace gradbus::test
