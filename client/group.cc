#include "client/group.h"

#include "client/launch_identity.h"

#include <sched.h>

#include <algorithm>
#include <bit>
#include <set>

#include "base/limits.h"
#include "client/gpu/loaded_libraries.h"

namespace gradbus::client {
namespace {

// The daemon always gets this long, or a short group timeout would take a busy one for frozen.
constexpr Milliseconds kMinDaemonTimeout{2000};
// A frozen daemon holds up a trainer's exit no longer than this, unless it is writing its buffers.
constexpr Milliseconds kLeaveReplyTimeout{1000};
// A trainer's thread runs ahead of its GPU. Leaving waits this long for the operations that its
// streams wait for, since failing those would end the process.
constexpr Milliseconds kLeaveGrace{5000};

// Finishing waits this long for a send to match a receive, since the peer may be finishing as well.
constexpr Milliseconds kMatchGrace{5000};

Milliseconds Remaining(Time deadline) {
  return std::max(Milliseconds(0), std::chrono::ceil<Milliseconds>(deadline - Clock::now()));
}

// Returns whether the submitting thread stages the operation itself, which is quicker than waking
// another. It must fit in the slots, or the other ranks would wait for this one's next call.
bool IsSmall(const Steps& steps, StagingGeometry staging) {
  constexpr uint64_t kMaxBytes = uint64_t{2} << 20;
  return steps.count() <= std::clamp<uint64_t>(kMaxBytes / staging.slot_bytes, 1, staging.slots);
}

}  // namespace

Group::Group(Connection& connection, Allocator& allocator, DeviceContexts& devices,
             const shm::Join& join)
    : connection_(connection),
      allocator_(allocator),
      devices_(devices),
      number_(join.channel),
      name_(join.group_name.str()),
      rank_(join.rank),
      requested_world_size_(join.world_size),
      rejoining_(join.generation != 0),
      file_(shm::Segment::CreateSparseFile("gradbus-channel",
                                           shm::Channel::Bytes(connection.daemon().geometry))),
      channel_(std::make_shared<shm::Channel>(file_.get(), connection.daemon().geometry)),
      stager_(*channel_, connection, join.rank),
      fences_(*channel_, stager_, join.world_size),
      op_(join.rank, join.world_size),
      recent_(channel_->geometry().max_ops + 1) {
  SetTimeout(join.timeout_ms);
  shm::Prefault(&channel_->header(), shm::kHeaderBytes);
  shm::Prefault(&channel_->result(shm::kJoinSequence), sizeof(shm::Result));
  const shm::Packet reply = connection_.Call(join, daemon_timeout_, file_.get());
  file_.Reset();
  if (reply.fd) stager_.OpenExchange(reply.fd.get(), join.world_size);
}

// NOLINTNEXTLINE(bugprone-exception-escape): its formats are checked when compiled.
Group::~Group() {
  shm::Leave leave;
  leave.channel = number_;
  try {
    if (const uint64_t last_awaited = fences_.gate().last_awaited()) {
      NoteAwaited(last_awaited);
      fences_.Wait(last_awaited, kLeaveGrace);
    }
    const Time deadline = Clock::now() + kLeaveGrace;
    for (const auto& message : messenger_owner_ ? messenger_owner_->ListUnfinished()
                                                : std::vector<Messenger::Unfinished>()) {
      if (message.holds_stream)
        messenger_owner_->Wait(message.number, Remaining(deadline), op_timeout_);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has failed, and may leave at once.
  }
  try {
    const auto idle = [this] {
      const uint64_t completed = channel_->header().completed.load();
      return fences_.Revoke() <= completed &&
             !(messenger_owner_ && messenger_owner_->waits_for_daemon());
    };
    connection_.CallOrSkipReply(leave, kLeaveReplyTimeout, idle, daemon_timeout_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): without a daemon, it has left.
  }
  const Error left(ErrorCode::kRankLost,
                   fmt::format("rank {} has left group {:?}", rank_.load(), name_));
  fences_.FailLocally(left);
  fences_.OpenGate();
  if (messenger_owner_) {
    messenger_owner_->FailLocally(left);
    messenger_owner_->Stop(daemon_timeout_);
  }
  stager_.Stop();  // It must not outlast staged_allocations_.
  TryToWithdrawBuffers();
  streams_.reset();
  fences_.AwaitQueuedCopies(daemon_timeout_);
  // It waits for the GPU, so the streams must have been released.
  graphs_owner_.reset();
}

void Group::SetTimeout(uint64_t timeout_ms) {
  const Milliseconds timeout = timeout_ms != 0 ? BoundedTimeout(timeout_ms) : kDefaultTimeout;
  op_timeout_ = timeout;
  daemon_timeout_ = timeout_ms == 0
                        ? connection_.timeout()
                        : std::min(connection_.timeout(), std::max(kMinDaemonTimeout, timeout));
}

template <class Body>
auto Group::AsThisRank(Body body) {
  try {
    return body();
  } catch (const Error& error) {
    throw Error(
        error.code(), fmt::format("rank {} of group {:?}: {}", rank_.load(), name_, error.what()),
        error.code() == ErrorCode::kDaemonLost ? RankList() : RankList::Of(OnlyRank(rank_)));
  }
}

template <class Body>
auto Group::WithFailureDetails(uint64_t sequence, Body body) {
  try {
    return body();
  } catch (const Error& failure) {
    failure_reported_ = true;
    TryToWithdrawBuffers();
    throw RecordOf(failure).ErrorOf(sequence);
  }
}

template <class Body>
auto Group::WithMessage(uint64_t fence, Body body) {
  Messenger* messenger = messenger_;
  const uint64_t number = fence - kMessageFence;
  if (fence >= kCapturedFence) ThrowCaptured();
  if (messenger == nullptr || number == 0 || number > messenger->last_posted())
    ThrowBadFence(fence);
  try {
    return body(*messenger, number);
  } catch (const Error&) {
    if (messenger->failed()) {
      failure_reported_ = true;
      TryToWithdrawBuffers();
    }
    throw;
  }
}

FailureRecord Group::RecordOf(const Error& failure) {
  FailureRecord record = {
      failure, fences_.LastSuccess(), {}, submitted_.load(std::memory_order_acquire)};
  for (uint64_t sequence = record.last_success + 1;
       sequence <= record.last_submitted && fences_.Started(sequence); ++sequence) {
    record.touched.push_back(Recent(sequence).writes);
  }
  return record;
}

std::optional<Error> Group::Failure() {
  std::optional<Error> failure = fences_.Failure();
  if (failure) {
    failure_reported_ = true;
    TryToWithdrawBuffers();
  }
  return failure;
}

std::optional<Error> Group::UnreportedFailure(bool or_unfinished) const {
  if (const Messenger* messenger = messenger_; messenger != nullptr && !failure_reported_) {
    const bool failed = messenger->failed();
    const std::vector<Messenger::Unfinished> unfinished = messenger->ListUnfinished();
    if (!unfinished.empty() && failed) return messenger->Cause();
    if (!unfinished.empty() && or_unfinished) {
      const Envelope& first = unfinished.front().envelope;
      return Error(ErrorCode::kRankLost,
                   fmt::format("rank {} of group {:?} exits before its {} with tag {} has finished",
                               rank_.load(), name_, first.kind, first.tag));
    }
  }
  // The failure is read first, since nothing completes after it.
  const bool failed = fences_.failed();
  const uint64_t completed = std::max(channel_->header().completed.load(), shm::kJoinSequence);
  if (failure_reported_ || completed >= last_fence()) return std::nullopt;
  if (failed) return fences_.Cause();
  if (!or_unfinished) return std::nullopt;
  return Error(ErrorCode::kRankLost,
               fmt::format("rank {} of group {:?} exits before its operation {} has finished",
                           rank_.load(), name_, completed));
}

Range Group::FrozenOperations() {
  if (!connection_.frozen()) return {};
  const uint64_t started = fences_.Revoke();
  const shm::ChannelHeader& header = channel_->header();
  const uint64_t completed = header.completed.load();
  const bool over = header.failed.load() != 0 || started <= completed;
  return over || started > last_fence() ? Range() : Range{completed + 1, started + 1};
}

void Group::WithdrawBuffers() {
  if (buffers_withdrawn_ || !connection_.frozen()) return;
  const Range frozen = FrozenOperations();
  std::set<uint64_t> written;
  if (const Messenger* messenger = messenger_)
    written = messenger->MatchedBuffers(/*on_gpu=*/false);
  const Range slots =
      frozen.empty() ? Range()
                     : Range{Recent(frozen.begin - 1).ring_end, Recent(frozen.end - 1).ring_end};
  for (uint64_t at = slots.begin; at < slots.end; ++at) {
    const auto slot = channel_->ReadSlot<shm::TensorDescriptor>(at);
    if (slot.tag == shm::SlotTag::kTensor) {
      written.insert(slot.output.buffer);
    } else if (slot.tag == shm::SlotTag::kAccumulator) {
      written.insert(std::bit_cast<shm::AccumulatorDescriptor>(slot).memory.buffer);
    }
  }
  allocator_.Withdraw(connection_, written);
  buffers_withdrawn_ = true;
}

void Group::TryToWithdrawBuffers() {
  try {
    WithdrawBuffers();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): see the declaration.
  }
}

void Group::CheckGpuMemoryIsSafe() {
  Range frozen = FrozenOperations();
  while (!frozen.empty() && Recent(frozen.begin).memory != Memory::kOnGpu) ++frozen.begin;
  const bool collective = !frozen.empty();
  const Messenger* messenger = messenger_;
  const bool receives = messenger != nullptr && !messenger->MatchedBuffers(/*on_gpu=*/true).empty();
  if (!(collective || receives) || !connection_.StillFrozen()) return;
  Throw(ErrorCode::kDaemonLost,
        "rank {} of group {:?}: the frozen gradbusd would write GPU memory of {} if it "
        "resumed; kill or continue that process, then rejoin",
        rank_.load(), name_,
        collective ? fmt::format("operation {}", frozen.begin - 1) : "a receive");
}

std::optional<FailureRecord> Group::FinalRecord() {
  const std::optional<Error> failure = fences_.Failure();
  if (!failure || fences_.CopiesOutstanding()) return std::nullopt;
  // Waits for a submission that has not seen the failure.
  const std::scoped_lock lock(submit_mutex_);
  FailureRecord record = RecordOf(*failure);
  if (messenger_owner_) record.messages = messenger_owner_->FinalRecord();
  if (messenger_owner_ && !record.messages) return std::nullopt;
  return record;
}

RankAssignment Group::assignment() const {
  const shm::ChannelHeader& header = channel_->header();
  if (header.completed.load(std::memory_order_acquire) < shm::kJoinSequence)
    return {rank_, requested_world_size_, 0};
  return header.assignment;
}

void Group::PrepareRejoin(shm::Join& join) const {
  const shm::ChannelHeader& header = channel_->header();
  if (const uint32_t latest = header.evicted_by.load())
    throw StaleRankError(name_, join.rank, join.generation, latest);
  join.lineage = header.lineage;
  if (header.completed.load() > shm::kJoinSequence) join.lineage.dropped = 0;
  if (!header.standbys[0].str().empty()) join.standbys = header.standbys;
}

void Group::SetLocation(std::string_view location) {
  shm::ChannelHeader& header = channel_->header();
  ++header.location_version;
  header.located_at = header.submitted.load();
  location = location.substr(0, header.location.size() - 1);
  for (size_t i = 0; i <= location.size(); ++i)
    header.location.at(i).store(i < location.size() ? location[i] : 0, std::memory_order_release);
  ++header.location_version;
}

void Group::ApplyAssignment() {
  const RankAssignment given = assignment();
  rank_ = given.rank;
  op_.SetAssignment(given);
  stager_.SetRank(rank_);
}

uint64_t Group::Submit(const gradbus_op* op, const OpenReplayGroup& open_replay_group) {
  const std::scoped_lock lock(submit_mutex_);
  if (op != nullptr && IsMessage(static_cast<OpKind>(op->kind))) return SubmitMessage(op);
  const uint64_t sequence = submitted_.load(std::memory_order_relaxed) + 1;
  // Throws if the group has failed, and finishes a small operation that nobody waited for.
  WithFailureDetails(sequence, [&] { fences_.Poll(sequence); });
  return AsThisRank([&] {
    op_.Read(op);
    CheckQueueSpace(sequence, shm::SlotsOf(op_.spec(), op_.tensors().size()));
    const int gpu = FindDevice();
    if (gpu != kHost && IsCapturing(devices_.ContextOf(gpu), op_.stream()))
      return Capture(devices_.ContextOf(gpu), open_replay_group);
    gpu == kHost ? SubmitOnHost(sequence) : SubmitOnGpu(sequence, gpu);
    return sequence;
  });
}

uint64_t Group::SubmitMessage(const gradbus_op* op) {
  const int gpu = AsThisRank([&] {
    op_.Read(op);
    return FindDevice();
  });
  if (!messenger_owner_) {
    // Throws if the group has failed, since there may be no daemon to ask.
    if (const auto failure = closing() ? std::nullopt : Failure()) throw Error(*failure);
    AsThisRank([&] {
      messenger_owner_ = std::make_unique<Messenger>(
          Messenger::Dependencies{connection_, allocator_, devices_, *channel_}, number_,
          daemon_timeout_);
    });
    messenger_ = messenger_owner_.get();
    // The watchdog may have failed the group just before it could see the messenger.
    if (const auto loss = connection_.AwaitLoss({})) OnDaemonLost(*loss);
  }
  if (messenger_owner_->failed()) {
    failure_reported_ = true;
    throw messenger_owner_->Cause();
  }
  return kMessageFence | AsThisRank([&] { return messenger_owner_->Post(op_, gpu); });
}

bool Group::MayOfferExchange(const Steps& steps) const {
  const RankAssignment place = assignment();
  return stager_.has_exchange() && place.generation != 0 && channel_->header().on_one_node != 0 &&
         place.world_size > 1 && Exchange::Suits(op_.spec(), op_.shapes(), steps, place.world_size);
}

void Group::DescribeOp(bool offers_exchange, uint16_t overlaps) {
  shm::OpDescriptor head;
  head.overlaps = overlaps;
  head.offers_exchange = offers_exchange ? 1 : 0;
  head.tensor_count = op_.tensors().size();
  head.spec = op_.spec();
  head.timeout_ms = op_.timeout_ms() != 0 ? op_.timeout_ms() : op_timeout_.load().count();
  channel_->WriteSlot(position_, head);
}

int Group::FindDevice() const {
  const void* memory = op_.AnyMemory();
  if (memory == nullptr) return kHost;
  if (const auto pointer = GpuPointer::At(reinterpret_cast<uintptr_t>(memory))) {
    return pointer->ordinal;
  }
  if (op_.stream() != nullptr) {
    Throw(ErrorCode::kInvalidArgument, "a stream orders only GPU memory, but {}; pass no stream",
          LoadedDriver() != nullptr ? "this lies on the host"
                                    : "this process has loaded no CUDA driver, and so has none");
  }
  return kHost;
}

void Group::SubmitOnHost(uint64_t sequence) {
  while (!staged_allocations_.empty() && staged_allocations_.front().first < stager_.oldest())
    staged_allocations_.pop_front();
  const Staging staging = DescribeHostTensors(sequence);
  const bool first = stager_.oldest() == Stager::kNone;
  bool offered = false;
  bool stage_here = false;
  if (staging != Staging::kNone) {
    const OpSpec& spec = op_.spec();
    const Steps steps(spec, op_.total_elements(), channel_->geometry().staging);
    offered = staging == Staging::kAll && MayOfferExchange(steps);
    stage_here = first && !offered && IsSmall(steps, channel_->geometry().staging);
    stager_.Push({sequence, spec, steps, position_ + 1, static_cast<uint32_t>(op_.tensors().size()),
                  stage_here, offered});
  }
  DescribeOp(offered);
  const bool empty = op_.total_elements() == 0 && op_.spec().kind != OpKind::kBarrier;
  Record(sequence, empty ? Memory::kNoElements : Memory::kOnHost);
  if (stage_here) stager_.Advance();
  Publish();
  // The daemon works on the first step meanwhile.
  if (stage_here) stager_.CatchUp(sequence);
  if (staging != Staging::kNone && !stage_here && !(first && offered)) fences_.Delegate(sequence);
}

void Group::SubmitOnGpu(uint64_t sequence, int ordinal) {
  if (!streams_) {
    streams_ = std::make_unique<StreamSync>(channel_, connection_, fences_, devices_, ordinal);
  }
  const auto held = devices_.exports().Hold();
  streams_->Describe(op_, position_ + 1);
  DescribeOp(/*offers_exchange=*/false, overlaps_.Add(op_, sequence, channel_->header().completed));
  try {
    auto* stream = static_cast<CUstream>(op_.stream());
    if (graphs_owner_) stream = graphs_owner_->FollowReplays(stream);
    streams_->SignalReady(stream, sequence, position_);
    Record(sequence, Memory::kOnGpu);
    Publish();
    if (graphs_owner_) PrecedeReplays();
  } catch (const Error& error) {
    // The stream holds a part of the operation, which cannot be taken back.
    Abort(error.what());
    throw;
  }
}

void Group::Record(uint64_t sequence, Memory memory) {
  position_ += shm::SlotsOf(op_.spec(), op_.tensors().size());
  uint32_t writes = 0;
  for (const LocalTensor& tensor : op_.tensors()) {
    if (tensor.output.bytes != 0) writes |= kTouchedOutputs;
    if (tensor.accumulator.bytes != 0) writes |= kTouchedAccumulators;
  }
  if (sequence < channel_->geometry().max_ops) {
    shm::Prefault(&channel_->result(sequence), sizeof(shm::Result));
  }
  Recent(sequence) = {position_, memory, writes};
  submitted_.store(sequence, std::memory_order_release);
}

void Group::Publish() {
  shm::ChannelHeader& header = channel_->header();
  header.cpu.store(sched_getcpu(), std::memory_order_relaxed);
  header.submitted.store(submitted_.load(std::memory_order_relaxed), std::memory_order_relaxed);
  // Orders the descriptors and the inputs before the count, and the count before WakeDaemon().
  header.published.store(position_);
  connection_.WakeDaemon(header);
}

void Group::CheckQueueSpace(uint64_t sequence, uint64_t slots) {
  const shm::ChannelGeometry& geometry = channel_->geometry();
  const uint64_t finished = fences_.Finished();
  if (sequence - finished > geometry.max_ops ||
      position_ + slots - Recent(finished).ring_end > geometry.ring_slots) {
    Throw(ErrorCode::kResourceExhausted,
          "its queue is full: it holds {} unfinished operations, and {} operations and tensors "
          "together; wait for an earlier fence, then submit again",
          geometry.max_ops, geometry.ring_slots);
  }
}

Group::Staging Group::DescribeHostTensors(uint64_t sequence) {
  bool staged = false;
  bool shared = false;
  bool fits = true;
  const auto locate = [&](auto side, shm::BufferRef& ref) -> decltype(side.data) {
    if (side.bytes == 0) return nullptr;
    const Allocator::Location location = allocator_.Locate(side.data, side.bytes);
    ref = location.ref;
    fits &= location.fits;
    shared |= ref.buffer != shm::kStagedBuffer;
    if (ref.buffer != shm::kStagedBuffer) return nullptr;
    if (location.staged) staged_allocations_.emplace_back(sequence, location.staged);
    if (GpuPointer::At(reinterpret_cast<uintptr_t>(side.data))) ThrowMixedMemory();
    staged = true;
    return side.data;
  };
  for (uint32_t i = 0; i < op_.tensors().size(); ++i) {
    const TensorShape& shape = op_.shapes()[i];
    auto descriptor = shm::TensorDescriptor::Of(shape);
    const LocalTensor& tensor = op_.tensors()[i];
    shm::AccumulatorDescriptor accumulator;
    stager_.tensor(position_ + 1 + i) = {shape, locate(tensor.input, descriptor.input),
                                         locate(tensor.output, descriptor.output),
                                         locate(tensor.accumulator, accumulator.memory)};
    channel_->WriteSlot(position_ + 1 + i, descriptor);
    if (op_.spec().schedule.accumulates) {
      channel_->WriteSlot(position_ + 1 + op_.tensors().size() + i, accumulator);
    }
  }
  // A tensor that overruns its allocation goes to the daemon, which refuses it to every rank. Its
  // count is wrong, so nothing is copied by it.
  if (!fits) return Staging::kNone;
  op_.CheckOverlap();
  if (!staged) return Staging::kNone;
  return shared ? Staging::kSome : Staging::kAll;
}

void Group::Abort(std::string_view reason, ErrorCode code) {
  failure_reported_ = true;
  shm::Abort abort;
  abort.channel = number_;
  abort.reason = decltype(abort.reason)::Of(reason);
  abort.code = code;
  connection_.Call(abort, daemon_timeout_);
}

void Group::ThrowBadFence(uint64_t fence) const {
  Throw(ErrorCode::kInvalidArgument,
        "{} is no fence of group {:?}; pass one that submitting to this group returned", fence,
        name_);
}

void Group::CheckFence(uint64_t fence) const {
  if (fence == 0 || fence > submitted_.load(std::memory_order_acquire)) ThrowBadFence(fence);
}

bool Group::WaitForMessages(Time deadline) {
  const Messenger* messenger = messenger_;
  if (messenger == nullptr) return true;
  const Time grace = std::min(deadline, Clock::now() + kMatchGrace);
  for (const Messenger::Unfinished& message : messenger->ListUnfinished()) {
    const uint64_t fence = kMessageFence | message.number;
    const bool optional = message.envelope.kind == OpKind::kReceive && !message.holds_stream;
    if (optional && !Wait(fence, Remaining(grace)) && !IsMatched(fence)) return false;
  }
  return std::ranges::all_of(messenger->ListUnsettled(), [&](uint64_t number) {
    return Wait(kMessageFence | number, Remaining(deadline));
  });
}

bool Group::IsMatched(uint64_t fence) {
  if (fence < kMessageFence)
    Throw(ErrorCode::kInvalidArgument, "{} is not the fence of a send or a receive", fence);
  return WithMessage(
      fence, [](Messenger& messenger, uint64_t number) { return messenger.IsMatched(number); });
}

int Group::SourceOf(uint64_t fence) const {
  return fence < kMessageFence || fence >= kCapturedFence
             ? kAnySource
             : messenger_.load()->SourceOf(fence - kMessageFence);
}

void Group::NoteAwaited(uint64_t sequence) const {
  std::atomic<uint64_t>& awaits = channel_->header().thread_awaits;
  for (uint64_t known = awaits.load(std::memory_order_relaxed);
       known < sequence &&
       !awaits.compare_exchange_weak(known, sequence, std::memory_order_relaxed);) {
  }
}

bool Group::Wait(uint64_t fence, Milliseconds timeout) {
  if (fence >= kCapturedFence) {
    const bool joined = GraphsOf(fence).IsJoined(fence - kCapturedFence);
    if (joined || timeout.count() == 0) return joined;
  }
  if (fence >= kMessageFence) {
    return WithMessage(fence, [&](Messenger& messenger, uint64_t number) {
      return messenger.Wait(number, timeout, op_timeout_);
    });
  }
  CheckFence(fence);
  if (timeout.count() != 0) NoteAwaited(fence);
  return WithFailureDetails(fence, [&] { return fences_.Wait(fence, timeout); });
}

void Group::StreamWait(uint64_t fence, void* stream, StreamAction action) {
  // Neither a message nor a replay waits for a batch.
  if (fence >= kMessageFence && action == StreamAction::kFlush) return;
  if (fence >= kCapturedFence) return GraphsOf(fence).StreamWait(fence - kCapturedFence, stream);
  if (fence >= kMessageFence) {
    return WithMessage(fence, [&](Messenger& messenger, uint64_t number) {
      messenger.StreamWait(number, stream, op_timeout_);
    });
  }
  CheckFence(fence);
  const std::scoped_lock lock(submit_mutex_);
  const auto poll = [&] { return WithFailureDetails(fence, [&] { return fences_.Poll(fence); }); };
  const bool done = poll();
  if (submitted_ - fence >= recent_.size()) return;
  AsThisRank([&] {
    if (Recent(fence).memory == Memory::kOnHost) {
      Throw(ErrorCode::kInvalidArgument,
            "fence {} is not of an operation on GPU memory; wait for it on the host", fence);
    }
    if (!done && Recent(fence).memory == Memory::kOnGpu) streams_->CheckStream(stream);
  });
  if (done || Recent(fence).memory != Memory::kOnGpu) return;
  // If the group has failed since the first poll, the second throws unless the operation succeeded.
  if (action != StreamAction::kFlush && !fences_.gate().NoteWait(fence) && poll()) return;
  AsThisRank([&] { streams_->Wait(stream, fence, action); });
}

UniqueFd Group::OpenDescriptor(uint64_t fence) {
  if (fence >= kMessageFence) {
    return WithMessage(fence, [](Messenger& messenger, uint64_t number) {
      return messenger.OpenDescriptor(number);
    });
  }
  CheckFence(fence);
  NoteAwaited(fence);
  return fences_.OpenDescriptor(fence);
}

std::optional<shm::Result> Group::ResultOf(uint64_t fence) {
  if (fence >= kCapturedFence) ThrowCaptured();
  if (!Wait(fence, Milliseconds(0))) return std::nullopt;
  if (fence >= kMessageFence) return shm::Result();
  // Holds back the submission that would reuse the slot.
  const std::scoped_lock lock(submit_mutex_);
  if (submitted_ - fence >= channel_->geometry().max_ops) {
    Throw(ErrorCode::kInvalidArgument,
          "group {:?} keeps the results of its last {} operations, and fence {} is older; ask "
          "sooner",
          name_, channel_->geometry().max_ops, fence);
  }
  return channel_->result(fence);
}

void Group::CheckDaemon(Milliseconds interval) {
  const shm::ChannelHeader& header = channel_->header();
  const uint64_t heartbeat = header.heartbeat.load(std::memory_order_relaxed);
  const Messenger* messenger = messenger_;
  const bool waiting = (header.completed.load() < submitted_.load() && !fences_.failed()) ||
                       (messenger != nullptr && messenger->waits_for_daemon());
  // Counting checks rather than time keeps a pause of this process from being blamed on the daemon.
  silence_ = waiting && heartbeat == last_heartbeat_ ? silence_ + interval : Milliseconds(0);
  last_heartbeat_ = heartbeat;
  if (silence_ > daemon_timeout_.load()) {
    connection_.MarkFrozen(daemon_timeout_);
  } else if (waiting) {
    connection_.RingDoorbell();
  }

  if (waiting && !rejoining_ && header.completed.load() < shm::kJoinSequence &&
      OutlivedTorchrun(rank_, requested_world_size_)) {
    try {
      Abort(kOutlivedTorchrun);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): without a daemon, it joins nothing.
    }
  }

  const uint64_t finished = fences_.Finished();
  const bool stuck = fences_.CopiesOutstanding() && finished == last_finished_;
  copying_back_ = stuck ? copying_back_ + interval : Milliseconds(0);
  last_finished_ = finished;
  // The copies may share a hardware queue with any of the trainer's work, however long that takes.
  if (copying_back_ <= op_timeout_.load()) return;
  fences_.FailStagingStream(
      {ErrorCode::kGpuFailed,
       fmt::format("rank {} of group {:?}: its stream has not copied staged results back in {} s; "
                   "look for an earlier CUDA error in this process",
                   rank_.load(), name_, Seconds(op_timeout_.load())),
       RankList::Of(OnlyRank(rank_))});
}

void Group::OnDaemonLost(const Error& cause) {
  const Error error(cause.code(),
                    fmt::format("rank {} of group {:?}: {}", rank_.load(), name_, cause.what()));
  fences_.FailLocally(error);
  if (Messenger* messenger = messenger_) messenger->FailLocally(error);
}

}  // namespace gradbus::client
