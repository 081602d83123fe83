#include "client/gpu/gpu_stager.h"

#include <algorithm>
#include <utility>

#include "client/background_thread.h"

namespace gradbus::client {
namespace {

constexpr uint64_t kStandInAlignment = 256;
// An area of this size grows no further just to hold more collectives at once.
constexpr uint64_t kAmpleStagingBytes = uint64_t{256} << 20;

// The driver lets a destroyed stream finish its work.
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
    bytes += (addresses.size() + kStandInAlignment - 1) / kStandInAlignment * kStandInAlignment;
  }
  return copies.back().offset;
}

GpuStager::GpuStager(Connection& connection, Timeline& timeline, Gpus& gpus,
                     const gpu::Context& context, StreamSignals& signals)
    : connection_(connection),
      timeline_(timeline),
      gpus_(gpus),
      context_(context),
      cu_(*context.driver),
      signals_(signals),
      in_(NewOwnedStream(context)),
      out_(NewOwnedStream(context)),
      inputs_(cu_),
      copies_back_(cu_),
      thread_(StartBackgroundThread("gradbus-copy", [this] { RunThread(); })) {}

GpuStager::~GpuStager() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  signals_.header().fence_signal.Notify();
  thread_.join();
  const gpu::ContextScope scope(context_);
  while (!staged_.empty()) DropOldest();
  if (area_) ReleaseAfterCopies(area_->memory());
  std::vector<CUevent> events;
  inputs_.MoveTo(events);
  copies_back_.MoveTo(events);
  gpus_.Retire(context_, std::move(events), [] {});
}

uint64_t GpuStager::LastWriterOf(Range addresses) const {
  uint64_t last = 0;
  const auto [begin, end] = writers_.equal_range(IntervalOf(addresses));
  for (auto writer = begin; writer != end; ++writer) last = std::max(last, writer->second);
  return last != 0 && last > timeline_.Finished() ? last : 0;
}

// An operation's room is free once its copy back is queued, since the next copy in waits for that.
std::optional<uint64_t> GpuStager::FreeOffset(uint64_t bytes) const {
  if (!area_ || bytes > area_->memory()->size()) return std::nullopt;
  // Those in earlier areas come first.
  const auto oldest = std::ranges::partition_point(
      staged_, [this](const Staged& staged) { return staged.memory != area_->memory(); });
  if (oldest == staged_.end()) return 0;
  const uint64_t head = oldest->room.begin;
  const uint64_t tail = staged_.back().room.end;
  const bool wrapped = tail <= head;
  if (bytes <= (wrapped ? head : area_->memory()->size()) - tail) return tail;
  if (!wrapped && bytes <= head) return 0;
  return std::nullopt;
}

GpuStager::Room GpuStager::FindRoom(uint64_t bytes, bool is_message) {
  std::unique_lock lock(mutex_);
  if (const auto offset = FreeOffset(bytes)) return {{area_->buffer(), *offset}};
  const uint64_t size = area_ ? area_->memory()->size() : 0;
  if (bytes <= size && size >= kAmpleStagingBytes && !is_message) {
    return {{area_->buffer(), 0}, staged_.back().sequence};
  }
  // Sharing waits for the daemon, and the thread goes on copying back meanwhile.
  lock.unlock();
  auto larger = std::make_unique<StagingArea>(connection_, gpus_, context_,
                                              std::max(bytes, size + (size / 2)));
  lock.lock();
  if (const auto smaller = std::exchange(area_, std::move(larger))) {
    if (staged_.empty() || staged_.back().memory != smaller->memory()) {
      ReleaseAfterCopies(smaller->memory());
    }
  }
  return {{area_->buffer(), 0}};
}

void GpuStager::CopyIn(CUstream stream, StagingPlan plan, const Room& room, uint64_t after,
                       uint64_t position, uint64_t sequence) {
  inputs_.Record(stream, sequence);
  inputs_.Await(in_.get(), sequence);
  inputs_.ForgetThrough(sequence);
  signals_.WaitForGate(in_.get(), after);
  if (last_writer_ <= timeline_.Finished()) writers_.clear();

  const std::scoped_lock lock(mutex_);
  copies_back_.Await(in_.get(), sequence);
  const CUdeviceptr start = area_->memory()->address() + room.start.offset;
  for (const StagingPlan::Copy& copy : plan.copies) {
    cu_.Check(cu_.cuMemcpyDtoDAsync(start + copy.offset, copy.addresses.begin,
                                    copy.addresses.size(), in_.get()),
              "stage GPU memory");
    if (!copy.written) continue;
    writers_.set({IntervalOf(copy.addresses), sequence});
    last_writer_ = sequence;
  }
  signals_.WriteReady(in_.get(), position, sequence);
  timeline_.ExpectCopyBack(sequence);
  staged_.push_back({sequence,
                     area_->memory(),
                     {room.start.offset, room.start.offset + plan.bytes},
                     std::move(plan.copies)});
  changed_.notify_one();
}

void GpuStager::WaitForCopiesBack(CUstream stream, uint64_t sequence) {
  const std::scoped_lock lock(mutex_);
  QueueCopiesBack(sequence);
  copies_back_.Await(stream, sequence);
}

void GpuStager::QueueCopiesBack(uint64_t sequence) {
  copies_back_.ForgetThrough(signals_.header().copied_back.load(std::memory_order_acquire));
  while (!staged_.empty() && staged_.front().sequence <= sequence) {
    const Staged& oldest = staged_.front();
    signals_.WaitForGate(out_.get(), oldest.sequence);
    timeline_.NoteQueuedCopyBack(oldest.sequence);
    const CUdeviceptr start = oldest.memory->address() + oldest.room.begin;
    for (const StagingPlan::Copy& copy : oldest.copies) {
      if (!copy.written) continue;
      cu_.Check(cu_.cuMemcpyDtoDAsync(copy.addresses.begin, start + copy.offset,
                                      copy.addresses.size(), out_.get()),
                "copy staged GPU memory back");
    }
    signals_.WriteCopiedBack(out_.get(), oldest.sequence);
    copies_back_.Record(out_.get(), oldest.sequence);
    DropOldest();
  }
}

// The last operation in an area that was outgrown takes the area with it.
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
  gpus_.Retire(context_, std::move(events), [memory = std::move(memory)] {});
}

void GpuStager::RunThread() {
  const gpu::ContextScope scope(context_);
  shm::ChannelHeader& header = signals_.header();
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !staged_.empty(); });
    if (stopping_) return;
    const uint32_t seen = header.fence_signal.Read();
    try {
      QueueCopiesBack(header.completed.load(std::memory_order_acquire));
    } catch (const Error& error) {
      return timeline_.GiveUpOnStream(error);
    }
    if (staged_.empty()) continue;
    lock.unlock();
    header.fence_signal.Sleep(seen, kNever);
  }
}

}  // namespace gradbus::client
