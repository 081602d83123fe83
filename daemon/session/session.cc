#include "daemon/session/session.h"

#include <sys/eventfd.h>
#include <utf8_validity.h>

#include <string>
#include <utility>

#include "base/limits.h"
#include "base/version.h"
#include "daemon/session/refusal.h"
#include "shm/endpoint.h"

namespace gradbus::session {
namespace {

constexpr uint32_t kRingSlots = 32768;
constexpr uint32_t kMaxUnfinishedOps = 16384;
static_assert(kRingSlots > 2 * kMaxTensorsPerOp);

std::string CheckedName(std::string name, const char* what) {
  CheckNameLength(name, what);
  if (!utf8_range::IsStructurallyValid(name)) {
    Throw(ErrorCode::kInvalidArgument, "the {} name {:?} is not UTF-8; choose one that is", what,
          name);
  }
  return name;
}

struct SharedMemory : Mapping {
  explicit SharedMemory(int file) : segment(file) {
    data = segment.data();
    size = segment.size();
  }

  shm::Segment segment;
};

}  // namespace

Session::Session(UniqueFd socket, const Greeting& greeting, Roster& roster, GpuImporter& gpus)
    : socket_(std::move(socket)),
      doorbell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      peer_(shm::PeerCredentials(socket_.get())),
      address_(greeting.address),
      geometry_{kRingSlots, kMaxUnfinishedOps, greeting.staging},
      roster_(roster),
      gpus_(gpus) {
  if (doorbell_) return;
  Refuse(socket_.get(), OutOfDescriptors());
  throw OutOfDescriptors();
}

Session::~Session() {
  for (const auto& [number, channel] : channels_) {
    roster_.Remove(*channel, end_cause_, /*orderly=*/false);
  }
}

bool Session::Serve() {
  shm::Packet packet;
  const shm::Transfer received = shm::Receive(socket(), packet);
  if (received != shm::Transfer::kDone) return received == shm::Transfer::kWouldBlock;
  if (!greeted_) return Greet(packet);
  if (packet.type() == shm::MessageType::kRelease) {
    Release(packet.As<shm::Release>());
    return true;
  }

  if (unanswered_) {
    end_cause_ = "sent a request before the last one was answered";
    return false;
  }
  shm::Reply reply;
  try {
    if (!Handle(packet)) return true;
  } catch (const Error& error) {
    reply.error = shm::WireError::Of(error);
  }
  Answer(reply);
  return true;
}

void Session::Answer(const shm::Reply& reply) {
  if (shm::Send(socket(), reply) != shm::Transfer::kWouldBlock) return;
  end_cause_ = "stopped reading the daemon's replies";
  // The event loop then finds the socket closed.
  shutdown(socket(), SHUT_RDWR);
}

template <class Function>
auto Session::Later(Function answer) {
  unanswered_ = std::make_shared<bool>();
  return [this, answer, alive = std::weak_ptr(unanswered_)](auto... arguments) {
    if (alive.expired()) return;
    unanswered_.reset();
    answer(std::move(arguments)...);
  };
}

bool Session::Greet(shm::Packet& packet) {
  if (packet.type() != shm::MessageType::kHello) {
    Refuse(socket(), {ErrorCode::kInvalidArgument, "a session must begin with a hello"});
    return false;
  }
  if (packet.fd_dropped) {
    Refuse(socket(), OutOfDescriptors());
    return false;
  }
  greeted_ = true;
  client_version_ = packet.As<shm::Hello>().version.str();
  process_ = std::move(packet.fd);
  shm::HelloReply reply;
  reply.version = decltype(reply.version)::Of(kVersion);
  reply.features = shm::kFeatureGpu | shm::kFeatureSharding;
  reply.address = address_;
  reply.geometry = geometry_;
  return shm::Send(socket(), reply, doorbell()) == shm::Transfer::kDone;
}

bool Session::Handle(shm::Packet& packet) {
  if (packet.fd_dropped) throw OutOfDescriptors();
  switch (packet.type()) {
    case shm::MessageType::kImport:
      Import(packet.As<shm::Import>(), packet.fd.get());
      return true;
    case shm::MessageType::kImportGpu:
      return ImportGpu(packet.As<shm::ImportGpu>(), std::move(packet.fd));
    case shm::MessageType::kAwaitUnmapping:
      gpus_.AwaitUnmapping(Later([this] { Answer({}); }));
      return false;
    case shm::MessageType::kJoin:
      Join(packet.As<shm::Join>(), packet.fd.get());
      return true;
    case shm::MessageType::kLeave:
      Leave(packet.As<shm::Leave>());
      return true;
    case shm::MessageType::kAbort: {
      const auto message = packet.As<shm::Abort>();
      roster_.Abort(FindChannel(message.channel), message.reason.str());
      return true;
    }
    default:
      Throw(ErrorCode::kUnsupported,
            "gradbusd {} does not know message {} of client {:?}; upgrade the daemon", kVersion,
            static_cast<uint32_t>(packet.type()), client_version_);
  }
}

void Session::CheckNewBuffer(uint64_t buffer) const {
  if (buffers_.size() >= kMaxBuffersPerSession) {
    Throw(ErrorCode::kResourceExhausted,
          "a client may hold {} allocations; free some, or carve tensors out of larger ones",
          kMaxBuffersPerSession);
  }
  if (buffer == shm::kStagedBuffer || buffers_.contains(buffer)) {
    Throw(ErrorCode::kInvalidArgument, "buffer number {} is taken", buffer);
  }
}

void Session::Import(const shm::Import& message, int file) {
  CheckNewBuffer(message.buffer);
  buffers_.emplace(message.buffer, std::make_shared<const SharedMemory>(file));
}

bool Session::ImportGpu(const shm::ImportGpu& message, UniqueFd file) {
  std::vector<GpuShare::Part> parts = std::exchange(parts_, {});
  if (message.part == 0) parts.clear();
  CheckNewBuffer(message.buffer);
  if (message.parts != 0) {
    if (!file || message.part != parts.size() || message.parts > kMaxPartsPerBuffer ||
        message.bytes > kMaxElementsPerOp) {
      Throw(ErrorCode::kInvalidArgument, "part {} of {} of a GPU buffer is not valid", message.part,
            message.parts);
    }
    parts.push_back({std::move(file), message.bytes});
    if (parts.size() < message.parts) {
      parts_ = std::move(parts);
      return true;
    }
  }
  gpus_.Import({message.gpu, message.handle, std::move(parts), message.staging != 0},
               Later([this, buffer = message.buffer](GpuImporter::Outcome outcome) {
                 shm::Reply reply;
                 if (const Error* error = std::get_if<Error>(&outcome)) {
                   reply.error = shm::WireError::Of(*error);
                 } else {
                   buffers_.emplace(buffer, std::get<0>(std::move(outcome)));
                 }
                 Answer(reply);
               }));
  return false;
}

void Session::Release(const shm::Release& message) {
  const auto released = buffers_.extract(message.buffer);
  if (!released) return;
  for (const auto& [number, channel] : channels_) {
    channel->KeepIfNamed(message.buffer, released.mapped());
  }
}

void Session::Join(const shm::Join& message, int file) {
  if (channels_.size() >= kMaxGroupsPerSession) {
    Throw(ErrorCode::kResourceExhausted, "a client may be in {} groups; leave some",
          kMaxGroupsPerSession);
  }
  if (channels_.contains(message.channel)) {
    Throw(ErrorCode::kInvalidArgument, "channel number {} is taken", message.channel);
  }
  CheckRank(message.rank, message.world_size);
  const std::string launch = message.launch.str();
  const Membership membership = {
      .secret = launch.empty() ? "ticket " + message.secret.str()
                               : fmt::format("user {} {}", peer_.uid, launch),
      .job_name = CheckedName(message.job_name.str(), "job"),
      .group_name = CheckedName(message.group_name.str(), "group"),
      .rank = message.rank,
      .world_size = message.world_size,
      .timeout = message.timeout_ms == 0 ? kDefaultTimeout : BoundedTimeout(message.timeout_ms),
      .pid = peer_.pid,
      .uid = peer_.uid,
  };
  auto channel =
      std::make_unique<RankChannel>(file, geometry_, buffers_, message.rank, message.world_size);
  roster_.Add(membership, *channel, Clock::now());
  channels_.emplace(message.channel, std::move(channel));
}

void Session::Leave(const shm::Leave& message) {
  roster_.Remove(FindChannel(message.channel), "left the group", /*orderly=*/true);
  channels_.erase(message.channel);
}

RankChannel& Session::FindChannel(uint64_t number) {
  const auto found = channels_.find(number);
  if (found == channels_.end()) {
    Throw(ErrorCode::kInvalidArgument, "this client has no channel number {}", number);
  }
  return *found->second;
}

void Session::OnDoorbell() {
  for (const auto& [number, channel] : channels_) channel->Heartbeat();
}

void Session::AddCpus(cpu_set_t& cpus) const {
  for (const auto& [number, channel] : channels_) {
    const int cpu = channel->cpu();
    if (cpu >= 0 && cpu < CPU_SETSIZE) CPU_SET(cpu, &cpus);
  }
}

void Session::SetAsleep(bool asleep) {
  for (const auto& [number, channel] : channels_) channel->SetAsleep(asleep);
}

}  // namespace gradbus::session
