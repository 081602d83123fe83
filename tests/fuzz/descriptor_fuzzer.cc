// Up to four ranks write what the input says into their rings, and free buffers meanwhile.
#include <bit>
#include <list>

#include "daemon/session/rank_channel.h"
#include "tests/fuzz/daemon.h"

namespace gradbus::fuzz {
namespace {

// A ring that soon wraps.
constexpr shm::ChannelGeometry kGeometry = {16, 8, kStaging};

struct Rank {
  explicit Rank(session::QuotaTracker& tracker)
      : file(SparseFile(shm::Channel::Bytes(kGeometry))),
        client(file.get(), kGeometry),
        port(file.get(), kGeometry, buffers, tracker, 0) {
    for (const uint64_t bytes : {7, 64, 4096, 20'000}) {
      const std::span<std::byte> block = memory.emplace_back(bytes);
      buffers[memory.size()] = std::make_shared<Mapping>(Mapping{block.data(), bytes});
      Daemon::Allow(block);
    }
    Daemon::Allow(port.staging());
  }

  UniqueFd file;
  shm::Channel client;
  std::list<std::vector<std::byte>> memory;
  session::Buffers buffers;
  session::RankChannel port;
};

using Slot = std::array<uint32_t, shm::kCacheLine / sizeof(uint32_t)>;

// These begin valid, or few inputs would get past the first checks. Act() spoils them afterwards.
OpSpec Spec(FuzzedDataProvider& input) {
  const auto cast = [&] { return static_cast<DataType>(input.ConsumeIntegralInRange(1, 4)); };
  OpSpec spec;
  spec.kind = static_cast<OpKind>(input.ConsumeIntegralInRange(1, 7));
  spec.reduce_type = spec.input_type = cast();
  spec.output_type = cast();
  if (spec.kind != OpKind::kGradient) return spec;
  spec.reduce_type = cast();
  spec.schedule = {input.ConsumeIntegralInRange<uint8_t>(1, 3), input.ConsumeBool(), 1};
  return spec;
}

TensorShape Shape(FuzzedDataProvider& input, OpKind kind, uint32_t world_size) {
  TensorShape shape = {Number(input)};
  if (kind == OpKind::kAllReduce) return shape;
  if (kind == OpKind::kGradient) shape.shard_size = input.ConsumeIntegralInRange(1U, world_size);
  if (kind == OpKind::kScatter) shape.source = input.ConsumeIntegralInRange(0U, world_size);
  shape.chunk = (shape.count / input.ConsumeIntegralInRange(1U, world_size)) + 1;
  return shape;
}

std::vector<Slot> Operation(FuzzedDataProvider& input, uint32_t world_size) {
  const auto ref = [&] {
    return shm::BufferRef{input.ConsumeIntegralInRange<uint64_t>(0, 4), Number(input)};
  };
  shm::OpDescriptor op;
  op.spec = Spec(input);
  op.tensor_count = input.ConsumeIntegralInRange(0, 3);
  op.offers_exchange = input.ConsumeIntegralInRange(0, 7) / 7;
  std::vector<Slot> slots = {std::bit_cast<Slot>(op)};
  for (uint32_t i = 0; i < op.tensor_count; ++i) {
    auto tensor = shm::TensorDescriptor::Of(Shape(input, op.spec.kind, world_size));
    tensor.input = ref();
    tensor.output = ref();
    slots.push_back(std::bit_cast<Slot>(tensor));
  }
  while (slots.size() < shm::SlotsOf(op.spec, op.tensor_count)) {
    slots.push_back(std::bit_cast<Slot>(shm::AccumulatorDescriptor{.memory = ref()}));
  }
  return slots;
}

void Act(FuzzedDataProvider& input, std::list<Rank>& ranks) {
  Rank& one = *std::next(ranks.begin(), Number(input) % ranks.size());
  switch (input.ConsumeIntegralInRange(0, 3)) {
    case 0:
      for (const Slot& slot : Operation(input, ranks.size())) {
        for (const Rank& rank : ranks)
          rank.client.WriteSlot(rank.client.header().published++, slot);
      }
      break;
    case 1: {
      const uint64_t position = Number(input);
      auto slot = one.client.ReadSlot<Slot>(position);
      slot.at(input.ConsumeIntegralInRange<size_t>(0, slot.size() - 1)) = Number(input);
      one.client.WriteSlot(position, slot);
      break;
    }
    case 2:
      (input.ConsumeBool() ? one.client.header().published : one.client.header().steps_staged) =
          Number(input);
      break;
    default:
      if (const uint64_t buffer = Number(input); one.buffers.contains(buffer)) {
        one.port.KeepIfInUse(buffer);
        one.buffers.erase(buffer);
      }
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  Daemon daemon;
  const int world_size = input.ConsumeIntegralInRange(1, 4);
  std::list<Rank> ranks;
  for (int rank = 0; rank < world_size; ++rank) {
    Rank& joining = ranks.emplace_back(daemon.tracker);
    joining.client.header().steps_staged = 1000;
    daemon.queue.Add({"", "job", "group", rank, world_size, kDefaultTimeout}, joining.port, nullptr,
                     Time());
  }
  while (input.remaining_bytes() != 0) {
    Act(input, ranks);
    if (!input.ConsumeBool()) daemon.Turn();
  }
  for (Rank& rank : ranks) daemon.queue.Remove(rank.port, {}, Time());
  return 0;
}

}  // namespace gradbus::fuzz
