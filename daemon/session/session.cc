#include "daemon/session/session.h"

#include <sys/eventfd.h>
#include <unistd.h>
#include <utf8_validity.h>

#include <algorithm>
#include <string>
#include <utility>

#include "base/job_secret.h"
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

std::string SecretOfTicket(const std::string& secret) { return "ticket " + secret; }

RendezvousAddress ReadRendezvous(const shm::Join& message) {
  const auto address = NetAddress::Parse(message.rendezvous_address.str());
  if (message.rendezvous > static_cast<uint32_t>(RendezvousAddress::Kind::kAtAddress) ||
      (message.rendezvous != 0 && !address) ||
      message.node_span > static_cast<uint32_t>(RendezvousAddress::NodeSpan::kSeveralNodes)) {
    Throw(ErrorCode::kInvalidArgument, "the join names no valid place for daemons to meet");
  }
  std::vector<NetAddress> standbys;
  for (const auto& text : message.standbys) {
    if (const auto standby = NetAddress::Parse(text.str())) standbys.push_back(*standby);
  }
  return {static_cast<RendezvousAddress::Kind>(message.rendezvous),
          static_cast<RendezvousAddress::NodeSpan>(message.node_span),
          address.value_or(NetAddress()), std::move(standbys)};
}

// An older ticket stays valid, but other nodes can use it only once a rank has joined with it here.
constexpr size_t kMaxRegisteredTickets = 16;

// Its socket, its doorbell and its pidfd.
constexpr uint64_t kSessionDescriptors = 3;

UniqueFd NewDoorbell() {
  UniqueFd doorbell(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!doorbell) throw OutOfDescriptors();
  return doorbell;
}

}  // namespace

Session::Session(UniqueFd& socket, uint64_t number, const Services& services)
    : services_(services),
      number_(number),
      peer_(shm::PeerCredentials(socket.get())),
      client_charge_(services.tracker, peer_.uid, Resource::kClients, 1),
      descriptors_charge_(services.tracker, peer_.uid, Resource::kDescriptors, kSessionDescriptors),
      doorbell_(NewDoorbell()),
      socket_(std::move(socket)),
      geometry_{kRingSlots, kMaxUnfinishedOps, services.hello.staging},
      parts_charge_(services.tracker, peer_.uid, Resource::kDescriptors, 0) {}

Session::~Session() {
  // A client gives up on all its groups at once.
  const bool gave_up =
      std::ranges::any_of(channels_, [](const auto& each) { return each.second->revoked(); });
  const Departure departure = gave_up ? kGaveUp : Departure{Departure::Kind::kLost, end_cause_};
  for (const auto& [number, channel] : channels_) {
    services_.groups.Remove(*channel, departure, Clock::now());
  }
  for (const std::string& secret : tickets_) services_.jobs.ReleaseTicket(secret);
  if (!job_.empty()) services_.jobs.DetachSession(job_);
  if (!watched_job_.empty()) services_.jobs.DetachSession(watched_job_);
}

bool Session::Serve() {
  shm::Packet packet;
  const shm::Transfer received = shm::Receive(socket(), packet);
  if (received != shm::Transfer::kDone) return received == shm::Transfer::kWouldBlock;
  if (!greeted_) return OnHello(packet);
  if (packet.type() == shm::MessageType::kRelease) {
    Release(packet.As<shm::Release>());
    return true;
  }
  if (packet.type() == shm::MessageType::kReleaseSnapshots) {
    snapshot_holds_.erase(packet.As<shm::ReleaseSnapshots>().hold);
    return true;
  }
  if (packet.type() == shm::MessageType::kRankExited) {
    const auto message = packet.As<shm::RankExited>();
    if (message.rank < 0 || message.rank >= message.world_size ||
        message.world_size > kMaxWorldSize)
      return false;
    services_.jobs.OnRankExited(SecretOfTicket(message.secret.str()), message.rank,
                                message.world_size, Clock::now());
    return true;
  }
  if (packet.type() == shm::MessageType::kWarn) {
    services_.warn(peer_.uid, fmt::format("process {} warns: {:?}", peer_.pid,
                                          packet.As<shm::Warn>().text.str()));
    return true;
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

template <class Message>
void Session::Answer(const Message& reply, int file) {
  if (shm::Send(socket(), reply, file) != shm::Transfer::kWouldBlock) return;
  end_cause_ = "stopped reading the daemon's replies";
  // The event loop then finds the socket closed.
  shutdown(socket(), SHUT_RDWR);
}

void Session::CheckNothingPending() const {
  if (!pending_) return;
  Throw(ErrorCode::kInvalidArgument, "an earlier request is pending; poll for its outcome first");
}

template <class Function>
auto Session::Defer(Function finish) {
  CheckNothingPending();
  pending_ = std::make_shared<std::optional<shm::Reply>>();
  return [finish, pending = std::weak_ptr(pending_)](auto... arguments) {
    const auto outcome = pending.lock();
    if (!outcome) return;
    shm::Reply& reply = outcome->emplace();
    try {
      finish(std::move(arguments)...);
    } catch (const Error& error) {
      reply.error = shm::WireError::Of(error);
    }
  };
}

void Session::AnswerPoll() {
  if (!pending_) Throw(ErrorCode::kInvalidArgument, "no request is pending");
  const std::optional<shm::Reply> outcome = *pending_;
  if (!outcome) return Answer(shm::Pending());
  pending_ = nullptr;
  Answer(*outcome);
}

bool Session::OnHello(shm::Packet& packet) {
  if (packet.type() != shm::MessageType::kHello) {
    Refuse(socket(), {ErrorCode::kInvalidArgument, "a session must begin with a hello"});
    return false;
  }
  if (packet.fd_dropped) {
    Refuse(socket(), OutOfDescriptors());
    return false;
  }
  if (const auto hello = packet.As<shm::Hello>(); hello.protocol != shm::kProtocol) {
    Refuse(socket(), shm::ProtocolMismatch(hello.version.str(), kVersion));
    return false;
  }
  greeted_ = true;
  process_ = std::move(packet.fd);
  shm::HelloReply reply;
  reply.version = decltype(reply.version)::Of(kVersion);
  reply.address = services_.hello.address;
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
      services_.gpus.AwaitUnmapping(packet.As<shm::AwaitUnmapping>().gpu, Defer([] {}));
      [[fallthrough]];
    case shm::MessageType::kPoll:
      AnswerPoll();
      return false;
    case shm::MessageType::kRegisterTicket:
      RegisterTicket(packet.As<shm::RegisterTicket>());
      return false;
    case shm::MessageType::kJoin:
      Join(packet.As<shm::Join>(), packet.fd.get());
      return false;
    case shm::MessageType::kWatchJob:
      WatchJob(packet.As<shm::WatchJob>());
      return false;
    case shm::MessageType::kOpenMailbox:
      FindChannel(packet.As<shm::OpenMailbox>().channel).OpenMailbox(packet.fd.get());
      return true;
    case shm::MessageType::kLeave:
      Leave(packet.As<shm::Leave>());
      return true;
    case shm::MessageType::kHoldSnapshots:
      HoldSnapshots(packet.As<shm::HoldSnapshots>());
      return true;
    case shm::MessageType::kWatchSnapshots:
    case shm::MessageType::kAddSnapshotFile:
    case shm::MessageType::kRemoveSnapshotFile:
    case shm::MessageType::kGetSnapshotFile:
    case shm::MessageType::kListSnapshotFiles:
      ServeSnapshotRequest(packet);
      return false;
    case shm::MessageType::kAbort: {
      const auto message = packet.As<shm::Abort>();
      services_.groups.Abort(FindChannel(message.channel), {message.reason.str(), message.code},
                             Clock::now());
      return true;
    }
    default:
      Throw(ErrorCode::kUnsupported, "gradbusd {} does not know message {}", kVersion,
            static_cast<uint32_t>(packet.type()));
  }
}

void Session::CheckNewBuffer(uint64_t buffer) const {
  if (buffers_.size() >= kMaxBuffersPerSession) {
    Throw(ErrorCode::kResourceExhausted,
          "a client may hold {} allocations; free some, or carve tensors out of larger ones",
          kMaxBuffersPerSession);
  }
  if (buffer == shm::kStagedBuffer || buffer == shm::kOverrunBuffer || buffers_.contains(buffer)) {
    Throw(ErrorCode::kInvalidArgument, "buffer number {} is taken", buffer);
  }
}

void Session::Import(const shm::Import& message, int file) {
  CheckNewBuffer(message.buffer);
  buffers_.emplace(message.buffer,
                   MapSharedMemory(file, static_cast<int>(message.cpu), services_.tracker,
                                   peer_.uid, services_.unmapper));
}

bool Session::ImportGpu(const shm::ImportGpu& message, UniqueFd file) {
  // The descriptors of a pending import stay charged.
  CheckNothingPending();
  std::vector<GpuShare::Part> parts = std::exchange(parts_, {});
  if (message.part == 0) parts.clear();
  // A refusal ends the import, and its descriptors close.
  parts_charge_.Reset();
  CheckNewBuffer(message.buffer);
  if (message.parts != 0) {
    if ((message.fabric != 0) == bool{file} || message.part != parts.size() ||
        message.parts > kMaxPartsPerBuffer || message.bytes > kMaxElementsPerOp) {
      Throw(ErrorCode::kInvalidArgument, "part {} of {} of a GPU buffer is not valid", message.part,
            message.parts);
    }
    parts_charge_.Add(parts.size() + 1);
    parts.push_back({std::move(file), message.handle, message.bytes});
    if (parts.size() < message.parts) {
      parts_ = std::move(parts);
      return true;
    }
  }
  services_.gpus.Import({message.gpu, message.handle, std::move(parts), message.staging != 0},
                        Defer([this, buffer = message.buffer](GpuImporter::Outcome outcome) {
                          FinishImport(buffer, std::move(outcome));
                        }));
  AnswerPoll();
  return false;
}

void Session::FinishImport(uint64_t buffer, GpuImporter::Outcome outcome) {
  parts_charge_.Reset();
  if (const Error* error = std::get_if<Error>(&outcome)) throw Error(*error);
  buffers_.emplace(buffer,
                   CountGpuMemory(std::get<0>(std::move(outcome)), services_.tracker, peer_.uid));
}

void Session::Release(const shm::Release& message) {
  if (!buffers_.contains(message.buffer)) return;
  for (const auto& [number, channel] : channels_) channel->KeepIfInUse(message.buffer);
  buffers_.erase(message.buffer);
}

JoinRequest Session::ReadJoinRequest(const shm::Join& message) const {
  CheckRank(message.rank, message.world_size);
  JoinRequest request = {
      .secret = SecretOf(message.secret.str(), message.launch.str()),
      .job_name = CheckedName(message.job_name.str(), "job"),
      .group_name = CheckedName(message.group_name.str(), "group"),
      .rank = message.rank,
      .world_size = message.world_size,
      .timeout = message.timeout_ms == 0 ? kDefaultTimeout : BoundedTimeout(message.timeout_ms),
      .pid = peer_.pid,
      .uid = peer_.uid,
      .client = number_,
      .weight = message.weight == 0 ? kDefaultWeight : message.weight,
  };
  CheckWeight(request.weight);
  request.rendezvous = ReadRendezvous(message);
  if (request.rendezvous.kind != RendezvousAddress::Kind::kNone && message.secret.str().empty())
    Throw(ErrorCode::kInvalidArgument, "a job that may span nodes needs a ticket or a job key");
  request.fingerprint = message.fingerprint;
  request.min_epoch = EpochNow();
  if (message.generation != 0) {
    request.rejoin = {message.generation,
                      message.shrink != 0,
                      RangesOf(message.lost.Listed()),
                      BoundedTimeout(message.rejoin_timeout_ms),
                      message.lineage,
                      message.rank};
  }
  return request;
}

void Session::RegisterTicket(const shm::RegisterTicket& message) {
  const NetAddress address = services_.jobs.RegisterTicket(
      tickets_.emplace_back(SecretOfTicket(message.secret.str())), peer_.uid,
      NetAddress::Of(message.known_peer.str()).value_or(NetAddress()));
  if (tickets_.size() > kMaxRegisteredTickets) {
    services_.jobs.ReleaseTicket(tickets_.front());
    tickets_.pop_front();
  }
  shm::TicketRegistered reply;
  if (!address.empty()) reply.address = decltype(reply.address)::Of(format_as(address));
  Answer(reply);
}

void Session::Join(const shm::Join& message, int file) {
  if (channels_.size() >= kMaxGroupsPerSession) {
    Throw(ErrorCode::kResourceExhausted, "a client may be in {} groups; leave some",
          kMaxGroupsPerSession);
  }
  if (channels_.contains(message.channel)) {
    Throw(ErrorCode::kInvalidArgument, "channel number {} is taken", message.channel);
  }
  const JoinRequest request = ReadJoinRequest(message);
  RankChannel* earlier =
      message.earlier_channel != 0 ? &FindChannel(message.earlier_channel) : nullptr;
  auto channel =
      std::make_unique<RankChannel>(file, geometry_, buffers_, services_.tracker, peer_.uid);
  services_.groups.Add(request, *channel, earlier, Clock::now());
  const std::shared_ptr<ExchangeFile> exchange = channel->TakeExchange(request.world_size);
  if (request.rejoin) channel->MarkRejoining();
  process_id_ = message.process;
  channels_.emplace(message.channel, std::move(channel));
  RememberJob(request);
  Answer(shm::Reply(), exchange ? exchange->file.get() : -1);
}

// A process is a job's rank until it exits, even while it is in no group. That does not hold for
// one that is a whole job by itself, such as a notebook, which may stay connected long after.
void Session::RememberJob(const JoinRequest& request) {
  const bool is_several_ranks = last_join_.secret == request.secret &&
                                last_join_.group_name == request.group_name &&
                                last_join_.rank != request.rank && !request.rejoin;
  is_whole_job_ |= is_several_ranks;
  last_join_ = request;
  const bool keeps =
      !is_whole_job_ && (request.world_size > 1 ||
                         request.rendezvous.node_span != RendezvousAddress::NodeSpan::kUnknown);
  if (keeps) services_.jobs.AttachSession(request.secret);
  if (!job_.empty() && (keeps || is_whole_job_))
    services_.jobs.DetachSession(std::exchange(job_, {}));
  if (keeps) job_ = request.secret;
}

void Session::WatchJob(const shm::WatchJob& message) {
  if (watched_job_.empty()) {
    std::string secret = SecretOfTicket(message.secret.str());
    services_.jobs.AttachSession(secret);
    watched_job_ = std::move(secret);
  }
  shm::JobReport report;
  report.daemon_pid = getpid();
  services_.report_job(peer_.uid, message.launcher, report);
  Answer(report);
}

void Session::AddTo(uint64_t launcher, shm::JobReport& report) const {
  if (launcher == 0 || process_id_.launcher != launcher ||
      process_id_.local_rank >= report.processes.size()) {
    return;
  }
  // The session of a process that has been replaced may not have ended yet.
  shm::ProcessReport& process = report.processes.at(process_id_.local_rank);
  if (process_id_.restarts < process.restarts) return;
  if (process_id_.restarts > process.restarts) process = {.restarts = process_id_.restarts};
  process.join_timeouts += join_timeouts_;
  for (const auto& [number, channel] : channels_) channel->AddTo(process);
}

void Session::Leave(const shm::Leave& message) {
  if (FindChannel(message.channel).join_timed_out()) ++join_timeouts_;
  services_.groups.Remove(FindChannel(message.channel), kLeftGroup, Clock::now());
  channels_.erase(message.channel);
}

RankChannel& Session::FindChannel(uint64_t number) {
  const auto found = channels_.find(number);
  if (found == channels_.end()) {
    Throw(ErrorCode::kInvalidArgument, "this client has no channel number {}", number);
  }
  return *found->second;
}

std::string Session::SecretOf(const std::string& secret, const std::string& launch) const {
  if (launch.empty()) return SecretOfTicket(secret);
  const std::string job = fmt::format("user {} {}", peer_.uid, launch);
  return secret.empty() ? job : WithKey(job, secret);
}

void Session::HoldSnapshots(const shm::HoldSnapshots& message) {
  snapshot_holds_.try_emplace(message.hold, services_.snapshots,
                              SecretOf(message.secret.str(), message.launch.str()), peer_.uid);
}

void Session::ServeSnapshotRequest(shm::Packet& packet) {
  const auto request = packet.As<shm::GetSnapshotFile>();
  const auto found = snapshot_holds_.find(request.hold);
  if (found == snapshot_holds_.end())
    Throw(ErrorCode::kInvalidArgument, "this client has no hold number {}", request.hold);
  SnapshotStore::Hold& hold = found->second;
  switch (packet.type()) {
    case shm::MessageType::kWatchSnapshots:
      return Answer(shm::Reply(), hold.Watch().get());
    case shm::MessageType::kGetSnapshotFile:
      return Answer(shm::Reply(), hold.Find(request.id));
    case shm::MessageType::kListSnapshotFiles:
      return Answer(hold.List(request.id));
    case shm::MessageType::kAddSnapshotFile:
      hold.Add(request.id, std::move(packet.fd));
      break;
    default:
      hold.Remove(request.id);
  }
  Answer(shm::Reply());
}

bool Session::Dead() const {
  return std::ranges::any_of(channels_, [](const auto& each) { return each.second->dead(); });
}

bool Session::Waiting() const {
  return std::ranges::any_of(channels_, [](const auto& each) { return each.second->waiting(); });
}

void Session::OnDoorbell() {
  for (const auto& [number, channel] : channels_) {
    channel->Heartbeat(Clock::now());
    if (channel->WantsWaking()) services_.groups.Wake(*channel, Clock::now());
  }
}

}  // namespace gradbus::session
