// The messages of a session: plain structs, one to a packet, on a SOCK_SEQPACKET socket.
//
// The client asks and the daemon answers at once, one exchange at a time. A request that has to
// wait for a GPU's driver is answered with kPending, and the client then sends Poll until it gets
// the outcome. So a slow driver neither looks like a frozen daemon nor holds up other requests.
#pragma once

#include <array>
#include <compare>
#include <cstdint>

#include "base/gpu.h"
#include "base/join_request.h"
#include "base/limits.h"
#include "shm/channel.h"
#include "shm/process_report.h"
#include "shm/protocol.h"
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
  kRegisterTicket,
  kTicketRegistered,
  kPending,
  kPoll,
  kWarn,
  kRankExited,
  kOpenMailbox,
  kWatchJob,
  kJobReport,
  kHoldSnapshots,
  kReleaseSnapshots,
  kWatchSnapshots,
  kAddSnapshotFile,
  kRemoveSnapshotFile,
  kGetSnapshotFile,
  kListSnapshotFiles,
  kSnapshotFiles,
};

// A job's secret, as base/job_secret.h describes it.
using Secret = Text<192>;

template <class Message, MessageType Type>
struct MessageHeader {  // NOLINT(bugprone-crtp-constructor-accessibility): it must stay plain.
  static constexpr MessageType kType = Type;

  uint32_t size = sizeof(Message);
  MessageType type = kType;
};

// Answers a request with success or an error. Release, Warn and RankExited get no answer.
struct Reply : MessageHeader<Reply, MessageType::kReply> {
  WireError error;
};

// Opens a session. It may carry the client's pidfd, since forks keep a dead client's socket open.
struct Hello : MessageHeader<Hello, MessageType::kHello> {
  uint64_t protocol = kProtocol;
  Text<32> version;
};

// Accepts a session. It carries the doorbell, an eventfd that wakes the daemon.
struct HelloReply : MessageHeader<HelloReply, MessageType::kHelloReply> {
  uint64_t protocol = kProtocol;
  Text<32> version;
  // Tells this daemon from others, and survives a restart. Its upper half identifies the node.
  uint64_t address = 0;
  ChannelGeometry geometry;
};

// Shares host memory. It carries a memfd, which descriptors may name by `buffer` from now on.
struct Import : MessageHeader<Import, MessageType::kImport> {
  uint64_t buffer = 0;
  int64_t cpu = -1;  // A hint: the CPU that is about to touch its pages, and so places them.
};

// Shares GPU memory, which descriptors may name by `buffer` once the last part is answered. An
// ordinary allocation is one message with `handle`. A virtual-memory range is one message for each
// of its parts, which carries that part's descriptor, or has its fabric handle in `handle`.
struct ImportGpu : MessageHeader<ImportGpu, MessageType::kImportGpu> {
  uint64_t buffer = 0;
  GpuUuid gpu;
  IpcHandle handle{};
  uint64_t bytes = 0;  // Of this part.
  uint32_t part = 0;
  uint32_t parts = 0;    // 0 for a handle.
  uint32_t staging = 0;  // 1 if the client copies other memory through it. Only for the status.
  uint32_t fabric = 0;   // 1 if `handle` is this part's fabric handle.
};

// Waits until the daemon has unmapped that GPU's released buffers that no operation still names.
struct AwaitUnmapping : MessageHeader<AwaitUnmapping, MessageType::kAwaitUnmapping> {
  GpuUuid gpu;
};

// Answers a request that is not done yet. A session has at most one such request.
struct Pending : MessageHeader<Pending, MessageType::kPending> {};

// Asks for the outcome of the pending request.
struct Poll : MessageHeader<Poll, MessageType::kPoll> {};

// Writes a line to the daemon's log.
struct Warn : MessageHeader<Warn, MessageType::kWarn> {
  Text<512> text;
};

// Has the daemon unmap a buffer, once the operations published so far are done with it.
struct Release : MessageHeader<Release, MessageType::kRelease> {
  uint64_t buffer = 0;
};

// Joins a group, and carries the channel's memfd. Fence 1 says when all ranks have joined. The
// reply may carry the memfd of the group's exchange.
struct Join : MessageHeader<Join, MessageType::kJoin> {
  uint64_t channel = 0;  // The number by which the client names the channel.
  uint64_t timeout_ms = 0;
  int32_t rank = 0;
  int32_t world_size = 0;
  Secret secret;
  Text<kMaxNameBytes + 1> job_name;
  Text<kMaxNameBytes + 1> group_name;
  Text<64> launch;      // The launcher's job, which identifies it among one user's clients.
  uint32_t weight = 0;  // 0 for the default.

  // The next six are set by a rank that rejoins. `rank` and `world_size` are then its old ones.
  uint32_t generation = 0;       // The generation that it was in.
  uint64_t earlier_channel = 0;  // 0 if that belonged to another session.
  uint64_t rejoin_timeout_ms = 0;
  uint32_t shrink = 0;
  RankList lost;
  Lineage lineage;

  uint32_t rendezvous = 0;  // A RendezvousAddress::Kind.
  uint32_t node_span = 0;   // A RendezvousAddress::NodeSpan.
  Text<64> rendezvous_address;
  Standbys standbys;
  LaunchFingerprint fingerprint;
  ProcessId process;
};

// Asks for the address at which other daemons will find this one, to put in a new ticket. The
// daemon then accepts the secret for as long as the session lasts.
struct RegisterTicket : MessageHeader<RegisterTicket, MessageType::kRegisterTicket> {
  Secret secret;
  Text<64> known_peer;  // The numeric address of some node of the job, or empty.
};

struct TicketRegistered : MessageHeader<TicketRegistered, MessageType::kTicketRegistered> {
  Text<64> address;  // Empty if the daemon does not listen for other nodes.
};

// Says that a rank of a launcher's job has exited, so no new group of all its ranks can form.
struct RankExited : MessageHeader<RankExited, MessageType::kRankExited> {
  Secret secret;
  int32_t rank = 0;
  int32_t world_size = 0;
};

// Asks what a launcher's processes are doing. From then on the job counts as running for as long as
// the session lasts, even while all its ranks are being restarted.
struct WatchJob : MessageHeader<WatchJob, MessageType::kWatchJob> {
  Secret secret;
  uint64_t launcher = 0;
};

struct JobReport : MessageHeader<JobReport, MessageType::kJobReport> {
  int32_t daemon_pid = 0;
  std::array<ProcessReport, kMaxRanksPerNode> processes;  // By local rank.
};

// Adds a mailbox to a channel, and carries its memfd.
struct OpenMailbox : MessageHeader<OpenMailbox, MessageType::kOpenMailbox> {
  uint64_t channel = 0;
};

// Fails the group for every rank.
struct Abort : MessageHeader<Abort, MessageType::kAbort> {
  uint64_t channel = 0;
  Text<256> reason;
  ErrorCode code = ErrorCode::kAborted;  // Or that of a loss in another group.
  uint32_t padding = 0;
};

// Leaves a group. After the reply, the daemon touches nothing on the channel's behalf.
struct Leave : MessageHeader<Leave, MessageType::kLeave> {
  uint64_t channel = 0;
};

// Gives the session access to a job's snapshot files, which last as long as any hold on them.
struct HoldSnapshots : MessageHeader<HoldSnapshots, MessageType::kHoldSnapshots> {
  uint64_t hold = 0;  // The number by which the client names the hold.
  Secret secret;      // These two name the job, as in Join.
  Text<64> launch;
};

// Ends a hold. It gets no answer.
struct ReleaseSnapshots : MessageHeader<ReleaseSnapshots, MessageType::kReleaseSnapshots> {
  uint64_t hold = 0;
};

struct SnapshotFileId {
  uint64_t group = 0;   // A hash of the group's name.
  uint64_t number = 0;  // Random.

  auto operator<=>(const SnapshotFileId&) const = default;
};

template <MessageType Type>
struct SnapshotRequest : MessageHeader<SnapshotRequest<Type>, Type> {
  uint64_t hold = 0;
  SnapshotFileId id;
};

// Makes the hold a launcher's. The reply carries a socket that is readable when the files change.
using WatchSnapshots = SnapshotRequest<MessageType::kWatchSnapshots>;
// Carries a memfd, which the daemon keeps unless it has one with that id.
using AddSnapshotFile = SnapshotRequest<MessageType::kAddSnapshotFile>;
using RemoveSnapshotFile = SnapshotRequest<MessageType::kRemoveSnapshotFile>;
// The reply carries the memfd, if the daemon still has it.
using GetSnapshotFile = SnapshotRequest<MessageType::kGetSnapshotFile>;
// Asks for the ids that follow `id`. The reply is SnapshotFiles.
using ListSnapshotFiles = SnapshotRequest<MessageType::kListSnapshotFiles>;

struct SnapshotFiles : MessageHeader<SnapshotFiles, MessageType::kSnapshotFiles> {
  uint32_t watched = 0;  // 1 if a launcher holds them.
  uint32_t count = 0;
  std::array<SnapshotFileId, 128> ids;
};

// Returns the error with which a library and a daemon of different protocols refuse each other.
inline Error ProtocolMismatch(std::string_view library_version, std::string_view daemon_version) {
  return {ErrorCode::kUnsupported,
          fmt::format("libgradbus {:?} and gradbusd {:?} speak different protocols; install the "
                      "same version of both, and restart the daemon",
                      library_version, daemon_version)};
}

static_assert(sizeof(Reply) == 2056 && sizeof(Hello) == 48 && sizeof(HelloReply) == 72);
static_assert(sizeof(Import) == 24 && sizeof(Release) == 16 && sizeof(Leave) == 16);
static_assert(sizeof(Join) == 1288 && sizeof(Abort) == 280 && sizeof(RegisterTicket) == 264 &&
              sizeof(TicketRegistered) == 72);
static_assert(sizeof(ImportGpu) == 120 && sizeof(AwaitUnmapping) == 24);
static_assert(sizeof(HoldSnapshots) == 272 && sizeof(AddSnapshotFile) == 32 &&
              sizeof(SnapshotFiles) == 2064);

}  // namespace gradbus::shm
