// Up to three ranks post what the input says in their mailboxes, free buffers and leave meanwhile.
// The router copies for real, so AddressSanitizer sees it if it strays.
#include <list>

#include "daemon/session/rank_channel.h"
#include "tests/fuzz/daemon.h"

namespace gradbus::fuzz {
namespace {

constexpr shm::ChannelGeometry kGeometry = {16, 8, kStaging};

struct Block : Mapping {
  explicit Block(uint64_t bytes) : memory(bytes) {
    data = memory.data();
    size = bytes;
  }

  std::vector<std::byte> memory;
};

struct Rank {
  explicit Rank(session::QuotaTracker& tracker)
      : file(SparseFile(shm::Mailbox::Bytes(kStaging))),
        client(file.get(), kStaging),
        port(SparseFile(shm::Channel::Bytes(kGeometry)).get(), kGeometry, buffers, tracker, 0) {
    for (uint64_t number = 1; const uint64_t bytes : {7, 4096, 20'000})
      buffers[number++] = std::make_shared<Block>(bytes);
    port.OpenMailbox(file.get());
  }

  void Post(uint32_t post) const { client.post(client.header().posts++) = post; }

  UniqueFd file;
  shm::Mailbox client;
  session::Buffers buffers;
  session::RankChannel port;
};

void PostMessage(FuzzedDataProvider& input, const Rank& rank, const Envelope& envelope) {
  const uint32_t index = Number(input) % kMaxOpenMessages;
  const bool eager = input.ConsumeIntegralInRange(0, 7) == 7;
  rank.client.descriptor(index) = {
      envelope,
      eager ? shm::BufferRef{shm::kEagerBuffer, shm::kFirstEagerSlot + Number(input)}
            : shm::BufferRef{input.ConsumeIntegralInRange<uint64_t>(0, 3), Number(input)},
      Number(input)};
  rank.Post(index);
}

void Act(FuzzedDataProvider& input, Daemon& daemon, std::list<Rank>& ranks) {
  const auto one = std::next(ranks.begin(), Number(input) % ranks.size());
  switch (input.ConsumeIntegralInRange(0, 7)) {
    case 1:
      return one->Post(Number(input) | (input.ConsumeBool() ? shm::kAwaitPost : 0));
    case 2:
      one->client.header().handled = input.ConsumeBool() ? UINT64_MAX : Number(input);
      return;
    case 3:
      one->client.header().posts += Number(input);
      return;
    case 4:
      if (const uint64_t buffer = Number(input); one->buffers.contains(buffer)) {
        one->port.KeepIfInUse(buffer);
        one->buffers.erase(buffer);
      }
      return;
    case 5:
      daemon.queue.Remove(one->port, input.ConsumeBool() ? kLeftGroup : kVanished, Time());
      ranks.erase(one);
      return;
    case 6:
      return PostMessage(
          input, *one,
          {static_cast<OpKind>(Number(input) + 4), static_cast<DataType>(Number(input)),
           static_cast<int32_t>(Number(input)), 0, Number(input)});
    default: {
      // Two sides that match, or few inputs would move anything.
      const auto peer = static_cast<int32_t>(Number(input) % ranks.size());
      const uint64_t count = Number(input);
      PostMessage(input, *one, {OpKind::kSend, DataType::kFloat32, peer, 0, count});
      PostMessage(input, *std::next(ranks.begin(), peer),
                  {OpKind::kReceive, DataType::kFloat32, kAnySource, 0, count});
    }
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  Daemon daemon;
  const int world_size = input.ConsumeIntegralInRange(1, 3);
  std::list<Rank> ranks;
  for (int rank = 0; rank < world_size; ++rank) {
    daemon.queue.Add({"", "job", "group", rank, world_size, kDefaultTimeout},
                     ranks.emplace_back(daemon.tracker).port, nullptr, Time());
  }
  while (input.remaining_bytes() != 0 && !ranks.empty()) {
    Act(input, daemon, ranks);
    if (!input.ConsumeBool()) daemon.Turn();
  }
  for (Rank& rank : ranks) daemon.queue.Remove(rank.port, {}, Time());
  return 0;
}

}  // namespace gradbus::fuzz
