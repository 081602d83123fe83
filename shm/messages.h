// The messages of a session: plain structs, one to a packet, on a SOCK_SEQPACKET socket.
//
// The client asks and the daemon answers, one exchange at a time. Every message starts with its
// size and grows only at the end: a reader takes what it knows and leaves the rest at zero. New
// behaviour is announced by a feature bit in the hello.
#pragma once

#include <cstdint>

#include "base/gpu.h"
#include "base/limits.h"
#include "shm/channel.h"
#include "shm/wire_error.h"

namespace gradbus::shm {

enum class MessageType : uint32_t {
  kReply = 1,
  kHello,
  kHelloReply,
  kImport,
  kRelease,
  kJoin,
  kAbort,
  kLeave,
  kImportGpu,
  kAwaitUnmapping,
  kBook,
  kBooked,
};

// The daemon knows ImportGpu, AwaitUnmapping, and the channel's `ready` and `gate`.
inline constexpr uint64_t kFeatureGpu = 1;
// It knows gradient reductions, shard sizes, and joining by launcher.
inline constexpr uint64_t kFeatureSharding = 2;
// It knows weights, generations, and the channel's `started`, `revoked` and `seat`.
inline constexpr uint64_t kFeatureRecovery = 4;
// It knows Book, and a join's venue.
inline constexpr uint64_t kFeatureNodes = 8;
// It knows scatters, products and bitwise reductions.
inline constexpr uint64_t kFeatureScatter = 16;

template <class Message, MessageType Type>
struct MessageHeader {  // NOLINT(bugprone-crtp-constructor-accessibility): it must stay plain.
  static constexpr MessageType kType = Type;

  uint32_t size = sizeof(Message);
  MessageType type = kType;
};

// The answer to everything but a release, and a hello or a booking that is accepted.
struct Reply : MessageHeader<Reply, MessageType::kReply> {
  WireError error;
};

// Comes first. May carry a pidfd of the client, since forks keep a dead client's socket open.
struct Hello : MessageHeader<Hello, MessageType::kHello> {
  uint64_t features = 0;
  Text<32> version;
};

// Carries the doorbell, an eventfd that wakes the daemon.
struct HelloReply : MessageHeader<HelloReply, MessageType::kHelloReply> {
  uint64_t features = 0;
  Text<32> version;
  uint64_t address =
      0;  // Tells this daemon from others, and survives a restart. Its upper half is the machine's.
  ChannelGeometry geometry;
};

// Carries a memfd, which descriptors may name by `buffer` from now on.
struct Import : MessageHeader<Import, MessageType::kImport> {
  uint64_t buffer = 0;
};

// Shares GPU memory, which descriptors may name by `buffer` once the last part is answered. An
// ordinary allocation is one message with `handle`. A virtual-memory range is one message for each
// of its parts, which carries that part's descriptor.
struct ImportGpu : MessageHeader<ImportGpu, MessageType::kImportGpu> {
  uint64_t buffer = 0;
  GpuUuid gpu;
  IpcHandle handle{};
  uint64_t bytes = 0;  // Of this part.
  uint32_t part = 0;
  uint32_t parts = 0;    // 0 for a handle.
  uint64_t staging = 0;  // 1 if the client copies other memory through it. Only for the status.
};

// Answered once the released GPU buffers that no operation names are unmapped.
struct AwaitUnmapping : MessageHeader<AwaitUnmapping, MessageType::kAwaitUnmapping> {};

// The daemon unmaps the buffer once the operations published so far are done with it.
struct Release : MessageHeader<Release, MessageType::kRelease> {
  uint64_t buffer = 0;
};

// Carries the channel's memfd. The reply comes at once; fence 1 says when all ranks have joined.
struct Join : MessageHeader<Join, MessageType::kJoin> {
  uint64_t channel = 0;  // The client's number for it.
  uint64_t timeout_ms = 0;
  int32_t rank = 0;
  int32_t world_size = 0;
  Text<32> secret;
  Text<kMaxNameBytes + 1> job_name;
  Text<kMaxNameBytes + 1> group_name;
  Text<64> launch;      // If set, it takes the secret's place among this user's clients.
  uint32_t weight = 0;  // 0 for the default.

  // These are for a rank that comes back. Its rank and world size are those that it had.
  uint32_t generation = 0;       // The one that it was in.
  uint64_t earlier_channel = 0;  // 0 if that belonged to another session.
  uint64_t comeback_timeout_ms = 0;
  uint32_t shrink = 0;
  RankList lost;

  uint32_t venue = 0;   // A Venue::Kind.
  uint32_t spread = 0;  // A Venue::Spread.
  Text<64> venue_address;
};

// Asks where other daemons will find this one, for a new ticket. It then expects the secret for as
// long as the session lasts.
struct Book : MessageHeader<Book, MessageType::kBook> {
  Text<32> secret;
  Text<64> known_peer;  // The host of some node of the job, in numbers, or empty.
};

struct Booked : MessageHeader<Booked, MessageType::kBooked> {
  Text<64> address;  // Empty if they will not.
};

// Fails the group for every rank.
struct Abort : MessageHeader<Abort, MessageType::kAbort> {
  uint64_t channel = 0;
  Text<256> reason;
};

// After the reply, the daemon touches nothing on the channel's behalf.
struct Leave : MessageHeader<Leave, MessageType::kLeave> {
  uint64_t channel = 0;
};

static_assert(sizeof(Reply) == 2056 && sizeof(Hello) == 48 && sizeof(HelloReply) == 72);
static_assert(sizeof(Import) == 16 && sizeof(Release) == 16 && sizeof(Leave) == 16);
static_assert(sizeof(Join) == 776 && sizeof(Abort) == 272 && sizeof(Book) == 104 &&
              sizeof(Booked) == 72);
static_assert(sizeof(ImportGpu) == 120 && sizeof(AwaitUnmapping) == 8);

}  // namespace gradbus::shm
