#include "daemon/session/rank_channel.h"

#include <linux/futex.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <utility>

#include "shm/exchange.h"

namespace gradbus::session {
namespace {

[[noreturn]] void ThrowCorruptRing(uint64_t position) {
  Throw(ErrorCode::kInvalidArgument,
        "slot {} of its submission ring holds no valid descriptor; look for a stray write in that "
        "process",
        position);
}

// A waiting client that rings less often than this is stopped.
constexpr Milliseconds kMaxRingInterval{1000};

}  // namespace

RankChannel::RankChannel(int file, const shm::ChannelGeometry& geometry, const Buffers& buffers,
                         QuotaTracker& tracker, uint32_t user)
    : group_charge_(tracker, user, Resource::kGroups, 1),
      bytes_charge_(tracker, user, Resource::kMappedBytes, shm::Channel::Bytes(geometry)),
      tensors_charge_(tracker, user, Resource::kQueuedTensors, 0),
      channel_(file, geometry),
      buffers_(buffers),
      tracker_(tracker),
      user_(user) {}

void RankChannel::Admit(const RankAssignment& assignment, const Lineage& lineage) {
  channel_.header().assignment = assignment_ = assignment;
  channel_.header().lineage = lineage;
  Complete({});
}

void RankChannel::SetStandbys(std::span<const NetAddress> standbys) {
  shm::Standbys texts;
  for (size_t i = 0; i < std::min(standbys.size(), texts.size()); ++i)
    texts.at(i) = shm::Standbys::value_type::Of(format_as(standbys[i]));
  channel_.header().standbys = texts;
}

std::string RankChannel::Location() const {
  const shm::ChannelHeader& header = channel_.header();
  const uint32_t version = header.location_version;
  std::string text;
  for (const char character : header.location) {
    if (character == 0) break;
    text += character;
  }
  const bool current = header.located_at == header.submitted;
  return current && version % 2 == 0 && version == header.location_version ? text : "";
}

const Request* RankChannel::Next() {
  const uint64_t available = channel_.header().published.load() - position_;
  if (available == 0) return nullptr;

  auto op = channel_.ReadSlot<shm::OpDescriptor>(position_);
  if (op.spec.kind != OpKind::kGradient) op.spec.schedule = {};
  if (op.tag != shm::SlotTag::kOp || available > channel_.geometry().ring_slots ||
      shm::SlotsOf(op.spec, op.tensor_count) > available) {
    ThrowCorruptRing(position_);
  }
  if (unfinished_ == submissions_.size()) submissions_.push_back(std::make_unique<Submission>());
  Submission& submission = *submissions_[unfinished_];
  Request& request = submission.request;
  submission.position = position_++;
  CheckSpec(op.spec);
  if (IsMessage(op.spec.kind)) ThrowCorruptRing(submission.position);
  CheckTensorCount(op.spec.kind, op.tensor_count);
  if (op.tensor_count > submission.capacity) {
    tensors_charge_.Add(op.tensor_count - submission.capacity);
    submission.capacity = op.tensor_count;
  }
  request.spec = op.spec;
  request.timeout = BoundedTimeout(op.timeout_ms);

  descriptors_.clear();
  request.shapes.clear();
  for (uint32_t i = 0; i < op.tensor_count; ++i, ++position_) {
    const auto& tensor =
        descriptors_.emplace_back(channel_.ReadSlot<shm::TensorDescriptor>(position_));
    if (tensor.tag != shm::SlotTag::kTensor) ThrowCorruptRing(position_);
    request.shapes.push_back({tensor.count, tensor.chunk, tensor.first_rank, tensor.shard_size,
                              op.spec.kind == OpKind::kScatter ? tensor.source : 0});
  }
  if (!request.shapes.empty()) request.shapes[0].capture = op.capture;
  CheckShapes(op.spec.kind, request.shapes, assignment_.world_size);

  request.staged_bytes = 0;
  request.staging = nullptr;
  request.gpu = kHost;
  request.cpu = cpu();
  submission.gpu_known = false;
  request.memory.clear();
  for (uint32_t i = 0; i < op.tensor_count; ++i) {
    const uint64_t inputs = InputRange(op.spec, request.shapes[i], assignment_.rank).size();
    const uint64_t outputs = OutputRange(op.spec, request.shapes[i], assignment_.rank).size();
    request.memory.push_back(
        {Resolve({descriptors_[i].input, inputs, op.spec.input_type, "input", i}, submission),
         Resolve({descriptors_[i].output, outputs, op.spec.output_type, "output", i}, submission)});
    if (!op.spec.schedule.accumulates) continue;
    const auto slot = channel_.ReadSlot<shm::AccumulatorDescriptor>(position_);
    if (slot.tag != shm::SlotTag::kAccumulator) ThrowCorruptRing(position_);
    ++position_;
    const uint64_t held = AccumulatorRange(op.spec, request.shapes[i], assignment_.rank).size();
    request.memory.back().accumulator =
        Resolve({slot.memory, held, op.spec.reduce_type, "accumulator", i}, submission);
  }
  request.offers_exchange = op.offers_exchange != 0 && request.staging != nullptr;
  request.overlaps = op.overlaps;
  ++unfinished_;
  return &request;
}

std::byte* RankChannel::Resolve(const Side& side, Submission& submission) {
  Request& request = submission.request;
  const uint64_t bytes = side.elements * SizeOf(side.type);
  if (bytes == 0) return nullptr;
  if (side.ref.buffer == shm::kStagedBuffer) {
    CheckDevice(side, kHost, submission);
    request.staged_bytes += bytes;
    request.staging = staging().data();
    return nullptr;
  }
  if (side.ref.buffer == shm::kOverrunBuffer) {
    Throw(ErrorCode::kOutOfRange,
          "the {} of tensor {} is out of range: it needs {} bytes, but its allocation ends after "
          "{}; pass a count that fits",
          side.role, side.tensor, bytes, side.ref.offset);
  }
  const Mapping& mapping = *submission.pinned.emplace_back(FindBuffer(side));
  if (side.ref.offset > mapping.size || bytes > mapping.size - side.ref.offset) {
    Throw(ErrorCode::kOutOfRange,
          "the {} of tensor {} is out of range: it needs {} bytes from offset {} of an allocation "
          "of {}; pass a count that fits",
          side.role, side.tensor, bytes, side.ref.offset, mapping.size);
  }
  CheckDevice(side, mapping.gpu, submission);
  if (mapping.cpu >= 0 && submission.pinned.size() == 1) request.cpu = mapping.cpu;
  if (mapping.staging) request.staged_bytes += bytes;
  return mapping.data + side.ref.offset;
}

const std::shared_ptr<const Mapping>& RankChannel::FindBuffer(const Side& side) const {
  if (const auto live = buffers_.find(side.ref.buffer); live != buffers_.end()) return live->second;
  if (const auto named = buffer_uses_.find(side.ref.buffer);
      named != buffer_uses_.end() && named->second.kept) {
    return named->second.kept;
  }
  Throw(ErrorCode::kOutOfRange,
        "the {} of tensor {} is in no buffer of that rank's; submit before freeing", side.role,
        side.tensor);
}

// A kernel that strays faults, and a fault ends every job on the GPU.
void RankChannel::CheckDevice(const Side& side, int gpu, Submission& submission) {
  if (std::exchange(submission.gpu_known, true) && gpu != submission.request.gpu) {
    Throw(ErrorCode::kInvalidArgument,
          "the {} of tensor {} lies on another device than the memory before it; use one operation "
          "for each device",
          side.role, side.tensor);
  }
  submission.request.gpu = gpu;
  if (gpu != kHost && side.ref.offset % SizeOf(side.type) != 0) {
    Throw(ErrorCode::kInvalidArgument,
          "the {} of tensor {} is not aligned to its elements; align it", side.role, side.tensor);
  }
}

bool RankChannel::StreamArrived(size_t ahead) const {
  const std::atomic_ref ready(channel_.ready(submissions_[ahead]->position));
  return ready.load(std::memory_order_acquire) == completed_ + 1 + ahead;
}

bool RankChannel::Awaits(size_t ahead) const {
  const shm::ChannelHeader& header = channel_.header();
  return std::max(header.thread_awaits.load(std::memory_order_relaxed),
                  header.stream_awaits.load(std::memory_order_relaxed)) > completed_ + ahead;
}

void RankChannel::ExpectLast() {
  if (cpu() == sched_getcpu()) return;
  channel_.header().imminent.store(completed_ + 1, std::memory_order_relaxed);
}

bool RankChannel::Begin(size_t ahead) {
  channel_.header().started.store(completed_ + 1 + ahead);
  return !revoked();
}

void RankChannel::SetAsleep(bool asleep) {
  asleep_ = asleep;
  channel_.header().daemon_asleep.store(asleep ? 1 : 0);
}

uint64_t RankChannel::Backlog() const {
  const uint64_t submitted = channel_.header().submitted.load(std::memory_order_relaxed);
  if (failed_) return 0;
  return std::clamp(submitted, completed_, completed_ + channel_.geometry().max_ops) - completed_;
}

bool RankChannel::dead() const {
  return (channel_.header().liveness.load(std::memory_order_relaxed) & FUTEX_OWNER_DIED) != 0;
}

bool RankChannel::WantsWaking() const {
  const shm::ChannelHeader& header = channel_.header();
  return asleep_ && !failure_ &&
         (header.daemon_asleep.load() == 0 ||
          (!failed_ && (exchanging_ || header.published.load() != position_)));
}

uint64_t RankChannel::StagedSteps() const {
  return channel_.header().steps_staged.load() - steps_before_;
}

void RankChannel::FinishSteps(uint64_t steps) {
  steps_finished_ = steps_before_ + steps;
  channel_.header().steps_finished.store(steps_finished_, std::memory_order_release);
  channel_.header().step_signal.Notify();
}

void RankChannel::Heartbeat(Time now) {
  channel_.header().heartbeat.store(++heartbeat_, std::memory_order_relaxed);
  if (now - last_ring_ > kMaxRingInterval) last_silence_ = {last_ring_, now};
  last_ring_ = now;
}

Clock::duration RankChannel::TakeStoppedTime(Time since, Time now) {
  const auto [begin, end] =
      now - last_ring_ > kMaxRingInterval ? std::pair(last_ring_, now) : last_silence_;
  const Clock::duration stopped = end - std::max({begin, since, counted_until_});
  if (stopped <= kMaxRingInterval) return {};
  counted_until_ = end;
  return stopped;
}

void RankChannel::Complete(const OpResult& result) {
  exchanging_ = false;
  steps_before_ = steps_finished_;
  channel_.result(++completed_) = {result};
  shm::ChannelHeader& header = channel_.header();
  // Orders the results and the output buffers before the fence.
  header.completed.store(completed_, std::memory_order_release);
  header.gate.fetch_add(1, std::memory_order_release);
  header.fence_signal.Notify();
  header.step_signal.Notify();
  // The join is no submission.
  if (unfinished_ != 0) {
    submissions_.front()->pinned.clear();
    const auto first = submissions_.begin();
    std::rotate(first, first + 1, first + static_cast<ptrdiff_t>(unfinished_--));
  }
  if (position_ < next_expiry_) return;
  std::erase_if(buffer_uses_,
                [this](const auto& entry) { return entry.second.until <= position_; });
  next_expiry_ = UINT64_MAX;
  for (const auto& [buffer, named] : buffer_uses_) {
    if (named.kept) next_expiry_ = std::min(next_expiry_, named.until);
  }
}

std::shared_ptr<ExchangeFile> RankChannel::TakeExchange(int world_size) try {
  exchange_taken_ = true;
  std::shared_ptr<ExchangeFile> exchange = std::exchange(exchange_, nullptr);
  if (!exchange || !shm::ExchangeSegment::Serves(world_size)) return nullptr;
  if (!exchange->file) {
    exchange->charge =
        std::make_shared<QuotaTracker::Charge>(tracker_, user_, Resource::kDescriptors, 1);
    exchange->file = shm::Segment::CreateSparseFile(
        "gradbus-exchange", shm::ExchangeSegment::Bytes(channel_.geometry().staging, world_size));
  }
  return exchange;
} catch (const std::exception&) {
  // Without it, the rank offers no exchange, and its group stages ordinary memory.
  return nullptr;
}

void RankChannel::DecideExchange(bool exchanges) {
  exchanging_ = exchanges;
  shm::ChannelHeader& header = channel_.header();
  header.verdict.store(shm::Verdict(completed_ + 1, exchanges));
  header.step_signal.Notify();
}

void RankChannel::WakeIfUnattended() {
  if (channel_.header().waiters.load() == 0) channel_.header().idle_signal.Notify();
}

RankEndpoint::ExchangeReport RankChannel::ReadExchange() const {
  const shm::ChannelHeader& header = channel_.header();
  const bool done = header.exchanged.load() == completed_ + 1;
  return {header.exchange_progress.load(std::memory_order_relaxed),
          done ? std::optional(header.exchange_stats) : std::nullopt};
}

void RankChannel::OpenMailbox(int file) {
  if (mailbox_) Throw(ErrorCode::kInvalidArgument, "the channel has a mailbox already");
  RankMailbox& mailbox = mailbox_.emplace(file, channel_, buffers_, tracker_, user_);
  if (failure_) mailbox.Fail(*failure_);
}

void RankChannel::Fail(const Error& error) {
  if (!failure_) failure_ = error;
  if (mailbox_) mailbox_->Fail(error);
  End(error, shm::kFailed);
}

void RankChannel::AddTo(shm::ProcessReport& report) const {
  const bool formed = completed_ != 0;
  report.generation = std::max(report.generation, assignment_.generation);
  report.waiting |= waiting();
  report.joining |= !formed && !failed_;
  report.rejoining |= !formed && !failed_ && rejoining_;
  report.in_live_group |= formed && !failed_;
  report.late |= formed && failure_ && failure_->code() == ErrorCode::kDeadlineExceeded &&
                 failure_->ranks().Listed()[assignment_.rank];
}

void RankChannel::End(const Error& error, uint32_t how) {
  if (std::exchange(failed_, true)) return;
  shm::ChannelHeader& header = channel_.header();
  header.failure = shm::WireError::Of(error);
  header.failed.store(how, std::memory_order_release);
  header.idle_signal.Notify();
  header.fence_signal.Notify();
  header.step_signal.Notify();
  for (const auto& submission : submissions_) submission->pinned.clear();
  buffer_uses_.clear();
}

void RankChannel::ScanRing() {
  const uint64_t unread = std::min<uint64_t>(channel_.header().published.load() - position_,
                                             channel_.geometry().ring_slots);
  const auto note = [this](const shm::BufferRef& ref) {
    if (buffers_.contains(ref.buffer)) buffer_uses_[ref.buffer].until = scanned_;
  };
  for (scanned_ = std::max(scanned_, position_); scanned_ < position_ + unread;) {
    const auto slot = channel_.ReadSlot<shm::TensorDescriptor>(scanned_++);
    if (slot.tag == shm::SlotTag::kAccumulator) {
      note(std::bit_cast<shm::AccumulatorDescriptor>(slot).memory);
    } else if (slot.tag == shm::SlotTag::kTensor) {
      note(slot.input);
      note(slot.output);
    }
  }
}

void RankChannel::KeepIfInUse(uint64_t buffer) {
  if (mailbox_) mailbox_->ReadPosts();
  if (failed_) return;
  ScanRing();
  const auto named = buffer_uses_.find(buffer);
  if (named == buffer_uses_.end()) return;
  if (named->second.until <= position_) {
    buffer_uses_.erase(named);
    return;
  }
  named->second.kept = buffers_.at(buffer);
  next_expiry_ = std::min(next_expiry_, named->second.until);
}

}  // namespace gradbus::session
