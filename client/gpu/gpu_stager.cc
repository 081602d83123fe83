#include "client/gpu/gpu_stager.h"

#include <algorithm>
#include <utility>

#include "client/background_thread.h"

namespace gradbus::client {
namespace {

// An area of this size grows no further just to hold more collectives at once.
constexpr uint64_t kStagingGrowthLimit = uint64_t{256} << 20;

// Creates a stream that its last owner destroys. A destroyed stream still finishes its work.
std::shared_ptr<CUstream_st> NewOwnedStream(const gpu::Context& context) {
  return {context.driver->NewUrgentStream(), [&context](CUstream stream) {
            const gpu::ContextScope scope(context);
            context.driver->cuStreamDestroy(stream);
          }};
}

auto IntervalOf(Range addresses) {
  return boost::icl::interval<uint64_t>::right_open(addresses.begin, addresses.end);
}

}  // namespace

uint64_t StagingPlan::Add(Range addresses, bool written) {
  if (written && !copies.empty() && copies.back().addresses == addresses) {
    copies.back().written = true;
  } else {
    copies.push_back({addresses, bytes, written});
    bytes += (addresses.size() + kAlignment - 1) / kAlignment * kAlignment;
  }
  return copies.back().offset;
}

GpuStager::GpuStager(Connection& connection, FenceTracker& fences, DeviceContexts& devices,
                     const gpu::Context& context, StreamSignals& signals)
    : connection_(connection),
      fences_(fences),
      devices_(devices),
      context_(context),
      cu_(*context.driver),
      signals_(signals),
      in_(NewOwnedStream(context)),
      out_(NewOwnedStream(context)),
      inputs_(cu_),
      copies_back_(cu_),
      thread_(
          StartBackgroundThread("gradbus-copy", [this](const auto& stop) { RunThread(stop); })) {}

GpuStager::~GpuStager() {
  thread_.request_stop();
  signals_.header().fence_signal.Notify();
  thread_.join();
  const gpu::ContextScope scope(context_);
  while (!staged_.empty()) DropOldest();
  if (area_) ReleaseAfterCopies(area_->memory());
  std::vector<CUevent> events;
  inputs_.MoveTo(events);
  copies_back_.MoveTo(events);
  devices_.CleanUpAfter(context_, std::move(events), [] {});
}

uint64_t GpuStager::LastWriterOf(Range addresses) const {
  uint64_t last = 0;
  const auto [begin, end] = writers_.equal_range(IntervalOf(addresses));
  for (auto writer = begin; writer != end; ++writer) last = std::max(last, writer->second);
  return last != 0 && last > fences_.Finished() ? last : 0;
}

// Finds free space in the ring. A region is free once its copy back is queued, since later copies
// in wait for that.
std::optional<uint64_t> GpuStager::FreeOffset(uint64_t bytes) const {
  if (!area_ || bytes > area_->memory()->size()) return std::nullopt;
  const auto oldest = std::ranges::upper_bound(staged_, ring_after_, {}, &Staged::sequence);
  if (oldest == staged_.end()) return 0;
  const uint64_t head = oldest->region.begin;
  const uint64_t tail = staged_.back().region.end;
  const bool wrapped = tail <= head;
  if (bytes <= (wrapped ? head : area_->memory()->size()) - tail) return tail;
  if (!wrapped && bytes <= head) return 0;
  return std::nullopt;
}

shm::BufferRef GpuStager::FindRegion(uint64_t bytes, bool is_message) {
  std::unique_lock lock(mutex_);
  if (const auto offset = FreeOffset(bytes)) return {area_->buffer(), *offset};
  const uint64_t size = area_ ? area_->memory()->size() : 0;
  if (bytes <= size && size >= kStagingGrowthLimit && !is_message) {
    ring_after_ = reuse_after_ = staged_.back().sequence;
    return {area_->buffer(), 0};
  }
  // Sharing waits for the daemon, and the thread goes on copying meanwhile.
  lock.unlock();
  auto larger = std::make_unique<StagingArea>(connection_, devices_, context_,
                                              std::max(bytes, size + (size / 2)));
  lock.lock();
  const std::unique_ptr<StagingArea> smaller = std::exchange(area_, std::move(larger));
  if (!staged_.empty()) ring_after_ = staged_.back().sequence;
  if (smaller && (staged_.empty() || staged_.back().memory != smaller->memory())) {
    ReleaseAfterCopies(smaller->memory());
  }
  return {area_->buffer(), 0};
}

void GpuStager::Push(CUstream stream, StagingPlan plan, uint64_t offset, uint64_t after,
                     uint64_t position, uint64_t sequence) {
  if (last_writer_ <= fences_.Finished()) writers_.clear();
  for (const StagingPlan::Copy& copy : plan.copies) {
    if (!copy.written) continue;
    writers_.set({IntervalOf(copy.addresses), sequence});
    last_writer_ = sequence;
  }
  const std::scoped_lock lock(mutex_);
  inputs_.Record(stream, sequence);
  fences_.ExpectCopyBack(sequence);
  staged_.push_back({.sequence = sequence,
                     .position = position,
                     .after = std::max(after, reuse_after_),
                     .memory = area_->memory(),
                     .region = {offset, offset + plan.bytes},
                     .copies = std::move(plan.copies)});
  QueueCopies(signals_.header().completed.load(std::memory_order_acquire));
  changed_.notify_one();
}

void GpuStager::WaitForCopiesBack(CUstream stream, uint64_t sequence) {
  const std::scoped_lock lock(mutex_);
  QueueCopies(sequence);
  copies_back_.Await(stream, sequence);
}

void GpuStager::QueueCopies(uint64_t sequence) {
  queued_through_ = std::max(queued_through_, sequence);
  copies_back_.ForgetThrough(signals_.header().copied_back.load(std::memory_order_acquire));
  // A copy in goes first if it can, since a copy back may have to wait for a peer.
  for (; !staged_.empty(); DropOldest()) {
    const uint64_t done = std::min(queued_through_, staged_.front().sequence - 1);
    for (; copied_in_ < staged_.size() && staged_[copied_in_].after <= done; ++copied_in_) {
      QueueCopyIn(staged_[copied_in_]);
    }
    if (staged_.front().sequence > queued_through_) return;
    QueueCopyBack(staged_.front());
    --copied_in_;
  }
}

void GpuStager::QueueCopyIn(const Staged& staged) {
  inputs_.Await(in_.get(), staged.sequence);
  inputs_.ForgetThrough(staged.sequence);
  copies_back_.Await(in_.get(), staged.sequence);
  signals_.WaitForGate(in_.get(), staged.after);
  for (const StagingPlan::Copy& copy : staged.copies) {
    cu_.Check(cu_.cuMemcpyDtoDAsync(staged.AddressOf(copy), copy.addresses.begin,
                                    copy.addresses.size(), in_.get()),
              "stage GPU memory");
  }
  signals_.WriteReady(in_.get(), staged.position, staged.sequence);
}

void GpuStager::QueueCopyBack(const Staged& staged) {
  signals_.WaitForGate(out_.get(), staged.sequence);
  fences_.NoteQueuedCopyBack(staged.sequence);
  for (const StagingPlan::Copy& copy : staged.copies) {
    if (!copy.written) continue;
    cu_.Check(cu_.cuMemcpyDtoDAsync(copy.addresses.begin, staged.AddressOf(copy),
                                    copy.addresses.size(), out_.get()),
              "copy staged GPU memory back");
  }
  signals_.WriteCopiedBack(out_.get(), staged.sequence);
  copies_back_.Record(out_.get(), staged.sequence);
}

// Drops the oldest operation, and releases its staging area if that was replaced and is now unused.
void GpuStager::DropOldest() {
  std::shared_ptr<gpu::VirtualRange> memory = std::move(staged_.front().memory);
  staged_.pop_front();
  if (memory != area_->memory() && (staged_.empty() || memory != staged_.front().memory)) {
    ReleaseAfterCopies(std::move(memory));
  }
}

void GpuStager::ReleaseAfterCopies(std::shared_ptr<gpu::VirtualRange> memory) {
  StreamEvents ends(cu_);
  try {
    for (CUstream stream : {in_.get(), out_.get()}) ends.Record(stream, 0);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed context copies nothing.
  }
  std::vector<CUevent> events;
  ends.MoveTo(events);
  devices_.CleanUpAfter(context_, std::move(events), [memory = std::move(memory)] {});
}

void GpuStager::RunThread(const std::stop_token& stop) {
  const gpu::ContextScope scope(context_);
  shm::ChannelHeader& header = signals_.header();
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, stop, [this] { return !staged_.empty(); });
    // Reading the signal first keeps the destructor's notification from being missed.
    const uint32_t seen = header.fence_signal.Read();
    if (stop.stop_requested()) return;
    try {
      QueueCopies(header.completed.load(std::memory_order_acquire));
    } catch (const Error& error) {
      return fences_.FailStagingStream(error);
    }
    if (staged_.empty()) continue;
    lock.unlock();
    header.fence_signal.Sleep(seen, kNever);
  }
}

}  // namespace gradbus::client
