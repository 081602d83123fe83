// Seeded random operations, from real processes through a real daemon, against the reference.
#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <list>

#include "tests/support/node_test_fixture.h"
#include "tests/support/reference.h"

namespace gradbus::test {
namespace {

// An array at an odd address, in gradbus memory or not, between two guard zones.
class Array {
 public:
  Array(const Client& client, size_t bytes, Random& random)
      : before_(1 + Draw(random, 70)), bytes_(bytes) {
    const size_t total = before_ + bytes + kGuardBytes;
    if (Draw(random, 1) == 0) {
      whole_ = shared_.emplace(client.Allocate<std::byte>(total));
    } else {
      ordinary_.resize(total);
      whole_ = ordinary_;
    }
    std::ranges::fill(whole_, kGuard);
  }

  std::span<std::byte> bytes() const { return whole_.subspan(before_, bytes_); }
  bool GuardsAreIntact() const {
    const auto guard = [](std::byte b) { return b == kGuard; };
    return std::ranges::all_of(whole_.first(before_), guard) &&
           std::ranges::all_of(whole_.last(kGuardBytes), guard);
  }

 private:
  static constexpr std::byte kGuard{0xA5};
  static constexpr size_t kGuardBytes = 64;

  size_t before_;
  size_t bytes_;
  std::optional<Buffer<std::byte>> shared_;
  Bytes ordinary_;
  std::span<std::byte> whole_;
};

// One tensor as every rank imagines it, from the seed they share.
struct Story {
  gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
  std::vector<Range> chunks;  // In elements, by rank.
  std::vector<Bytes> inputs;  // By rank.
  Expected expected;          // The full result.
};

Story Imagine(const OpSpec& spec, int root, int world_size, Random& random) {
  Story story;
  gradbus_tensor& tensor = story.tensor;
  tensor.count = Draw(random, std::array{0, 9, 300, 300, 3000, 12000}.at(Draw(random, 5)));
  uint64_t first = root;
  uint64_t chunk = tensor.count;
  if (spec.kind == OpKind::kReduceScatter || spec.kind == OpKind::kAllGather) {
    first = tensor.first_rank = Draw(random, 2) == 0 ? Draw(random, world_size - 1) : 0;
    chunk = (tensor.count + world_size - first - 1) / (world_size - first);
    if (Draw(random, 2) == 0) tensor.chunk = chunk += Draw(random, tensor.count);
  }
  uint64_t next = 0;
  for (uint64_t rank = 0; std::cmp_less(rank, world_size); ++rank) {
    const uint64_t size = rank < first ? 0 : std::min(chunk, tensor.count - next);
    story.chunks.push_back({next, next + size});
    next += size;
    const uint64_t count = IsReducing(spec.kind) ? tensor.count : size;
    story.inputs.push_back(RandomElements(spec.input_type, count, random));
    if (IsReducing(spec.kind)) continue;
    const Expected part = Reference(spec, {&story.inputs.back(), 1}, static_cast<int>(rank));
    story.expected.result.insert(story.expected.result.end(), part.result.begin(),
                                 part.result.end());
    story.expected.stats += part.stats;
  }
  if (IsReducing(spec.kind)) story.expected = Reference(spec, story.inputs);
  return story;
}

// One rank's part in one operation: it submits on construction.
class Trial {
 public:
  Trial(const Client& client, Group& group, const OpSpec& spec, Random& shared, Random& own)
      : label_(fmt::format("{} {} of {} via {} to {}, rank {}", spec.kind, spec.reduction,
                           spec.input_type, spec.reduce_type, spec.output_type, group.rank())) {
    const int root = spec.kind == OpKind::kBroadcast ? Draw(shared, group.world_size() - 1) : 0;
    std::vector<gradbus_tensor> tensors(Draw(shared, 2) == 0 ? Draw(shared, 5) : 1);
    for (gradbus_tensor& tensor : tensors) {
      const Story story = Imagine(spec, root, group.world_size(), shared);
      tensor = Place(story, spec, group.rank(), client, own);
      stats_ += story.expected.stats;
      count_ += tensor.count;
    }
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = static_cast<uint32_t>(spec.kind);
    op.reduction = static_cast<uint32_t>(spec.reduction);
    op.input_type = static_cast<uint32_t>(spec.input_type);
    op.reduce_type = static_cast<uint32_t>(spec.reduce_type);
    op.output_type = static_cast<uint32_t>(spec.output_type);
    op.scale = spec.scale;
    op.root = root;
    op.tensors = tensors.data();
    op.tensor_count = tensors.size();
    fence_ = group.Submit(op);
  }

  void Verify() const {
    SCOPED_TRACE(label_);
    const gradbus_result result = fence_.Result();
    for (const auto& [actual, expected] : checks_)
      EXPECT_TRUE(std::ranges::equal(actual, expected));
    for (const Array& array : arrays_) EXPECT_TRUE(array.GuardsAreIntact());
    EXPECT_PRED3(SameSumOfSquares, result.sum_of_squares, stats_.sum_of_squares, count_);
    EXPECT_EQ(result.nonfinite_count, stats_.nonfinite_count);
    RankSet ranks;
    for (const int rank : std::span(result.nonfinite_ranks, result.nonfinite_rank_count)) {
      ranks.set(rank);
    }
    EXPECT_EQ(ranks, stats_.nonfinite_ranks);
  }

 private:
  gradbus_tensor Place(const Story& story, const OpSpec& spec, int rank, const Client& client,
                       Random& own) {
    const size_t in_size = SizeOf(spec.input_type);
    const size_t out_size = SizeOf(spec.output_type);
    const Range whole = {0, story.tensor.count};
    const Range in = IsReducing(spec.kind) ? whole : story.chunks[rank];
    const Range out = spec.kind == OpKind::kReduceScatter ? story.chunks[rank] : whole;
    std::span<std::byte> input;
    std::span<std::byte> output;
    if (in_size == out_size && Draw(own, 1) == 0) {
      const auto both = arrays_.emplace_back(client, whole.size() * in_size, own).bytes();
      input = both.subspan(in.begin * in_size, in.size() * in_size);
      output = both.subspan(out.begin * out_size, out.size() * out_size);
    } else {
      input = arrays_.emplace_back(client, in.size() * in_size, own).bytes();
      output = arrays_.emplace_back(client, out.size() * out_size, own).bytes();
      checks_.emplace_back(input, story.inputs[rank]);
    }
    std::ranges::copy(story.inputs[rank], input.begin());
    const auto expected =
        std::span(story.expected.result).subspan(out.begin * out_size, output.size());
    checks_.emplace_back(output, Bytes(expected.begin(), expected.end()));

    gradbus_tensor tensor = story.tensor;
    tensor.input = input.empty() ? nullptr : input.data();
    tensor.output = output.empty() ? nullptr : output.data();
    return tensor;
  }

  std::string label_;
  std::list<Array> arrays_;
  std::vector<std::pair<std::span<const std::byte>, Bytes>> checks_;
  OpStats stats_;
  size_t count_ = 0;
  Fence fence_{nullptr, 0};
};

// The world sizes share out the types and reductions between them, and draw the rest at random.
std::vector<OpSpec> SpecsFor(int world_size, Random& random) {
  std::vector<OpSpec> specs;
  const std::vector<OpSpec> every = EveryReduction();
  for (size_t i = world_size - 1; i < every.size(); i += 8) {
    OpSpec spec = every[i];
    if (Draw(random, 1) == 0) spec.kind = OpKind::kReduceScatter;
    if (IsFloat(spec.input_type) && Draw(random, 1) == 0) spec.scale = 0.37;
    specs.push_back(spec);
  }
  for (const OpSpec& spec : every) {
    if (spec.reduction != Reduction::kSum || spec.reduce_type != spec.input_type) continue;
    specs.emplace_back(spec).kind = Draw(random, 2) == 0 ? OpKind::kBroadcast : OpKind::kAllGather;
  }
  std::ranges::shuffle(specs, random);
  return specs;
}

class RandomOperationsTest : public NodeTest, public testing::WithParamInterface<int> {};

TEST_P(RandomOperationsTest, EqualTheReferenceToTheBit) {
  const int world_size = GetParam();
  std::list<Process> trainers;
  for (int rank = 0; rank < world_size; ++rank) {
    trainers.emplace_back([&] {
      const Client client(socket());
      Group group = client.Join(ticket(), rank, world_size);
      Random shared(world_size);
      Random own((100 * world_size) + rank);
      // Each rank lets a different number of operations pile up.
      std::deque<Trial> in_flight;
      for (const OpSpec& spec : SpecsFor(world_size, shared)) {
        in_flight.emplace_back(client, group, spec, shared, own);
        for (; in_flight.size() > Draw(own, 6); in_flight.pop_front()) in_flight.front().Verify();
      }
      for (const Trial& trial : in_flight) trial.Verify();
    });
  }
  for (Process& trainer : trainers) EXPECT_EQ(trainer.Join(), 0);
}

INSTANTIATE_TEST_SUITE_P(Ranks, RandomOperationsTest, testing::Range(1, 9),
                         testing::PrintToStringParamName());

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
  StopDaemon();
  StartDaemon(/*threads=*/1);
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
  for (float& value : values) tensors.push_back({sizeof(gradbus_tensor), &value, &value, 1, 0, 0});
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
