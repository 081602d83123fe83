// Three clients send what the input says over real sockets, with descriptors of every kind.
#include <fcntl.h>
#include <sys/socket.h>

#include <optional>

#include "daemon/session/session.h"
#include "tests/fuzz/daemon.h"

namespace gradbus::fuzz {
namespace {

// Answers later, as the driver does.
struct SlowGpus final : GpuImporter {
  void Import(GpuShare share, std::function<void(Outcome)> done) override {
    answers.emplace_back([done, fails = share.staging] {
      done(fails ? Outcome(Error(ErrorCode::kGpuFailed, "no"))
                 : std::make_shared<const Mapping>(Mapping{nullptr, 64, 0}));
    });
  }
  void AwaitUnmapping(const GpuUuid& /*gpu*/, std::function<void()> done) override {
    answers.push_back(done);
  }

  std::vector<std::function<void()>> answers;
};

struct Tickets final : JobRegistry {
  NetAddress RegisterTicket(const std::string& /*secret*/, uint32_t /*user*/,
                            const NetAddress& known_peer) override {
    ++registered;
    return known_peer;
  }
  void ReleaseTicket(const std::string& /*secret*/) override { --registered; }
  void OnRankExited(const std::string& /*secret*/, int rank, int world_size,
                    Time /*now*/) override {
    Require(rank >= 0 && rank < world_size, "a rank was not checked");
  }
  void AttachSession(const std::string& /*secret*/) override { ++registered; }
  void DetachSession(const std::string& /*secret*/) override { --registered; }
  ~Tickets() override {
    Require(registered == 0, "a ticket or a job was not released exactly once");
  }

  int registered = 0;
};

struct Client {
  explicit Client(const session::Services& services) {
    std::array<int, 2> ends{};
    Require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0, "cannot make sockets");
    socket.Reset(ends[0]);
    UniqueFd accepted(ends[1]);
    session = std::make_unique<session::Session>(accepted, ends[1], services);
  }

  UniqueFd socket;
  std::unique_ptr<session::Session> session;
  shm::ChannelGeometry geometry;  // Once it is greeted.
};

template <class Message>
std::vector<std::byte> BytesOf(const Message& message) {
  const auto bytes = std::as_bytes(std::span(&message, 1));
  return {bytes.begin(), bytes.end()};
}

std::vector<std::byte> JoinMessage(FuzzedDataProvider& input) {
  shm::Join join;
  join.channel = Number(input);
  join.rank = Number(input);
  join.world_size = 1 + Number(input);
  join.generation = Number(input);
  join.earlier_channel = Number(input);
  join.shrink = input.ConsumeBool();
  join.lost = {static_cast<uint32_t>(Number(input)), {static_cast<uint16_t>(Number(input))}};
  return BytesOf(join);
}

// A well-formed message, which the input then spoils.
std::vector<std::byte> Message(FuzzedDataProvider& input) {
  const auto type = static_cast<shm::MessageType>(
      input.ConsumeIntegralInRange(2, static_cast<int>(shm::MessageType::kListSnapshotFiles)));
  std::vector<std::byte> bytes;
  if (type == shm::MessageType::kJoin) {
    bytes = JoinMessage(input);
  } else {
    // Every other message begins with a buffer, a channel or a hold, if with anything.
    shm::ImportGpu message;
    message.type = type;
    message.buffer = Number(input);
    message.part = Number(input);
    message.parts = Number(input);
    message.fabric = input.ConsumeBool();
    bytes = BytesOf(message);
  }
  while (input.ConsumeIntegral<uint8_t>() > 200) {
    const auto place = input.ConsumeIntegralInRange<size_t>(0, bytes.size() - 1);
    if (input.ConsumeBool()) bytes.resize(place + 1);
    bytes[place] = std::byte{input.ConsumeIntegral<uint8_t>()};
  }
  return bytes;
}

UniqueFd Descriptor(FuzzedDataProvider& input, const Client& client) {
  switch (input.ConsumeIntegralInRange(0, 3)) {
    case 0:
      return SparseFile(shm::Channel::Bytes(client.geometry));
    case 1:
      return SparseFile(Number(input) % (uint64_t{1} << 62));
    case 2:
      return UniqueFd(open("/dev/null", O_RDWR));
    default:
      return {};
  }
}

// Returns whether the session goes on.
bool Send(Client& client, std::span<const std::byte> message, int descriptor) {
  shm::SendBytes(client.socket.get(), message, descriptor);
  if (!client.session->Serve()) return false;
  client.session->OnDoorbell();
  for (shm::Packet reply; shm::Receive(client.socket.get(), reply) == shm::Transfer::kDone;) {
    if (reply.type() == shm::MessageType::kHelloReply)
      client.geometry = reply.As<shm::HelloReply>().geometry;
  }
  return true;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static TaskQueue loop;
  static session::Unmapper unmapper(loop);
  FuzzedDataProvider input(data, size);
  Daemon daemon;
  SlowGpus gpus;
  Tickets tickets;
  session::SnapshotStore snapshots(daemon.tracker, unmapper);
  const session::Services services = {{0, kStaging},
                                      daemon.queue,
                                      tickets,
                                      gpus,
                                      daemon.tracker,
                                      unmapper,
                                      snapshots,
                                      [](uint32_t, std::string_view) {},
                                      [](uint32_t, uint64_t, shm::JobReport&) {}};
  std::array<std::optional<Client>, 3> clients;
  while (input.remaining_bytes() != 0) {
    std::optional<Client>& client = clients.at(input.ConsumeIntegralInRange(0, 2));
    try {
      if (!client) {
        client.emplace(services);
        if (!input.ConsumeBool()) Send(*client, BytesOf(shm::Hello()), -1);
      }
    } catch (const Error& error) {
      Require(error.code() == ErrorCode::kResourceExhausted, error.what());
      continue;
    }
    const std::vector<std::byte> message = Message(input);
    if (!Send(*client, message, Descriptor(input, *client).get()) || Number(input) == 7)
      client.reset();
    if (input.ConsumeBool()) continue;
    for (const auto& answer : std::exchange(gpus.answers, {})) answer();
    daemon.Turn();
    daemon.queue.Status(queue::Detail::kHistory);
  }
  return 0;
}

}  // namespace gradbus::fuzz
