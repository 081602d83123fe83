#include "client/gpu/gpu_messages.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "client/gpu/stream_sync.h"

namespace gradbus::client {
namespace {

// Blocks come in a few sizes to each power of two, so that they fit again and waste little.
uint64_t BlockSize(uint64_t bytes) {
  const uint64_t step = std::max<uint64_t>(std::bit_floor(bytes) / 4, 4096);
  return (bytes + step - 1) / step * step;
}

}  // namespace

GpuMessages::GpuMessages(std::shared_ptr<const shm::Mailbox> mailbox, Connection& connection,
                         DeviceContexts& devices, int ordinal)
    : mailbox_(std::move(mailbox)),
      connection_(connection),
      devices_(devices),
      context_(devices.ContextOf(ordinal)),
      cu_(*context_.driver),
      registered_(RegisterWithCuda(context_, mailbox_->stream_area())),
      uses_(cu_) {}

GpuMessages::~GpuMessages() {
  std::vector<CUevent> events;
  uses_.MoveTo(events);
  for (const auto& [number, entry] : entries_) events.push_back(entry.event);
  std::vector<std::shared_ptr<gpu::VirtualRange>> memory;
  for (const StagingArea& area : areas_) memory.push_back(area.memory());
  areas_.clear();
  devices_.CleanUpAfter(
      context_, std::move(events),
      [mailbox = mailbox_, &cu = cu_, stream = own_stream_, memory = std::move(memory)]() mutable {
        if (stream != nullptr) cu.cuStreamDestroy(stream);
        cu.cuMemHostUnregister(mailbox->stream_area().data());
        memory.clear();
      });
}

void GpuMessages::CheckStream(void* stream) const { CheckStreamOf(context_, stream); }

CUdeviceptr GpuMessages::AddressOf(const void* word) const {
  return registered_ + (static_cast<const std::byte*>(word) - mailbox_->stream_area().data());
}

shm::BufferRef GpuMessages::Prepare(uint64_t number, uint32_t index, const Envelope& envelope,
                                    const void* data, void* stream) {
  const gpu::ContextScope scope(context_);
  const auto address = reinterpret_cast<uintptr_t>(data);
  const GpuPointer pointer = PointerOn(context_, address);
  CheckStream(stream);
  Entry entry = {index, {address, address + envelope.bytes()}, std::nullopt};
  const shm::BufferRef ref =
      devices_.exports().Locate(context_, pointer, entry.addresses, SizeOf(envelope.type)).ref;

  const std::scoped_lock lock(mutex_);
  Sweep();
  auto* caller = static_cast<CUstream>(stream);
  if (ref.buffer == shm::kStagedBuffer) {
    const Block block = entry.block.emplace(TakeBlock(envelope.bytes()));
    entry.copies_back = envelope.kind == OpKind::kReceive;
    // A receive is copied in too, so that a failure leaves its memory as it was.
    cu_.Check(cu_.cuMemcpyDtoDAsync(block.address, address, envelope.bytes(), caller),
              "stage a message");
  }
  cu_.Check(cu_.cuEventCreate(&entry.event, CU_EVENT_DISABLE_TIMING), "create an event");
  cu_.Check(cu_.cuStreamWriteValue64(caller, AddressOf(&mailbox_->words(index).ready), number,
                                     CU_STREAM_WRITE_VALUE_DEFAULT),
            "signal from the stream");
  cu_.Check(cu_.cuEventRecord(entry.event, caller), "record an event");
  entries_[number] = entry;
  return entry.block ? entry.block->ref : ref;
}

GpuMessages::Block GpuMessages::TakeBlock(uint64_t bytes) {
  const uint64_t size = BlockSize(bytes);
  std::vector<Block>& free = free_blocks_[size];
  if (free.empty()) {
    const StagingArea& area = areas_.emplace_back(connection_, devices_, context_, size);
    for (uint64_t offset = 0; offset + size <= area.memory()->size(); offset += size)
      free.push_back({{area.buffer(), offset}, area.memory()->address() + offset, size});
  }
  const Block block = free.back();
  free.pop_back();
  return block;
}

void GpuMessages::Wait(uint64_t number, void* stream, bool done) {
  const gpu::ContextScope scope(context_);
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(number);
  if (found == entries_.end() || (done && !found->second.copies_back)) return;
  const Entry& entry = found->second;
  auto* waiter = static_cast<CUstream>(stream);
  constexpr const char* kAction = "make the stream wait";
  cu_.Check(cu_.cuStreamWaitEvent(waiter, entry.event, 0), kAction);
  if (copying_.contains(number)) return;
  if (!done) {
    cu_.Check(cu_.cuStreamWaitValue64(waiter, AddressOf(&mailbox_->words(entry.index).done), number,
                                      CU_STREAM_WAIT_VALUE_GEQ),
              kAction);
    NoteUse(waiter);
  }
  if (entry.copies_back) QueueCopyBack(found, waiter);
}

void GpuMessages::QueueCopyBack(Entries::iterator entry, CUstream stream) {
  const Entry& own = entry->second;
  constexpr const char* kAction = "copy a staged message back";
  // Two messages into the same memory land in the order in which they were waited for.
  for (const uint64_t number : copying_) {
    const Entry& other = entries_.at(number);
    if (!other.addresses.Intersect(own.addresses).empty())
      cu_.Check(cu_.cuStreamWaitEvent(stream, other.event, 0), kAction);
  }
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only staged memory is copied back.
  const CUdeviceptr staged = own.block->address;
  cu_.Check(cu_.cuMemcpyDtoDAsync(own.addresses.begin, staged, own.addresses.size(), stream),
            kAction);
  cu_.Check(cu_.cuEventRecord(own.event, stream), kAction);
  copying_.insert(entry->first);
}

bool GpuMessages::IsReached(const Entry& entry) const {
  const gpu::RelaxedCaptureScope relaxed(cu_);
  const CUresult state = cu_.cuEventQuery(entry.event);
  if (state == CUDA_ERROR_NOT_READY) return false;
  cu_.Check(state, "copy a staged message back");
  return true;
}

bool GpuMessages::Settle(uint64_t number) {
  const gpu::ContextScope scope(context_);
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(number);
  if (found == entries_.end()) return true;
  if (found->second.copies_back) {
    if (own_stream_ == nullptr) own_stream_ = cu_.NewUrgentStream();
    if (!copying_.contains(number)) QueueCopyBack(found, own_stream_);
    if (!IsReached(found->second)) return false;
  }
  Forget(found);
  return true;
}

void GpuMessages::Sweep() {
  constexpr int kChecks = 4;
  for (int check = 0; check < kChecks && !entries_.empty(); ++check) {
    auto next = entries_.upper_bound(sweep_from_);
    if (next == entries_.end()) next = entries_.begin();
    const auto& [number, entry] = *next;
    sweep_from_ = number;
    if ((mailbox_->words(entry.index).done.load() & ~shm::kGateOpen) >= number &&
        (!entry.copies_back || (copying_.contains(number) && IsReached(entry)))) {
      Forget(next);
    }
  }
}

void GpuMessages::Forget(Entries::iterator entry) {
  if (const std::optional<Block>& block = entry->second.block)
    free_blocks_[block->size].push_back(*block);
  cu_.cuEventDestroy(entry->second.event);
  copying_.erase(entry->first);
  entries_.erase(entry);
}

void GpuMessages::NoteUse(CUstream stream) {
  uses_.ForgetReached();
  uses_.Record(stream, 0);
}

std::vector<uint64_t> GpuMessages::List() const {
  const std::scoped_lock lock(mutex_);
  const auto numbers = std::views::keys(entries_);
  return {numbers.begin(), numbers.end()};
}

bool GpuMessages::Copying() const {
  const gpu::ContextScope scope(context_);
  const gpu::RelaxedCaptureScope relaxed(cu_);
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(copying_, [this](uint64_t number) {
    return cu_.cuEventQuery(entries_.at(number).event) == CUDA_ERROR_NOT_READY;
  });
}

}  // namespace gradbus::client
