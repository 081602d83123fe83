#include "daemon/engine/cuda/kernel_queue.h"

#include <algorithm>
#include <span>
#include <utility>

namespace gradbus::engine::cuda {

KernelQueue::Job::Job(KernelQueue& queue, const Arithmetic& arithmetic,
                      std::vector<GpuPiece> pieces)
    : queue_(queue), arithmetic_(arithmetic), pieces_(std::move(pieces)) {
  queue_.held_.push_back(this);
}

// NOLINTNEXTLINE(bugprone-exception-escape): there is room for every slot.
KernelQueue::Job::~Job() {
  if (launched_ == kNever) std::erase(queue_.held_, this);
  if (!slot_) return;
  queue_.stream_.Drain(mark_);
  queue_.free_slots_.push_back(*slot_);
}

const KernelStats* KernelQueue::Job::Poll(bool urgent) {
  if (launched_ == kNever && (urgent || Clock::now() >= queue_.next_batch_)) queue_.LaunchBatch();
  if (failure_) throw Error(*failure_);
  if (launched_ == kNever || !queue_.stream_.HasReached(mark_)) return nullptr;
  if (const std::optional<size_t> slot = std::exchange(slot_, std::nullopt)) {
    for (const KernelStats& block :
         std::span(queue_.block_stats_ + (*slot * queue_.module_.resident_blocks), blocks_)) {
      stats_ += block;
    }
    queue_.free_slots_.push_back(*slot);
  }
  return &stats_;
}

KernelQueue::KernelQueue(const gpu::Context& context, Milliseconds timeout)
    : context_(context), module_(context), stream_(context, timeout) {
  const gpu::Driver& cu = *context_.driver;
  const gpu::ContextScope scope(context_);
  void* memory = nullptr;
  cu.Check(cu.cuMemHostAlloc(&memory, kSlots * module_.resident_blocks * sizeof(KernelStats),
                             CU_MEMHOSTALLOC_DEVICEMAP),
           "allocate pinned memory");
  block_stats_ = static_cast<KernelStats*>(memory);
  cu.Check(cu.cuMemHostGetDevicePointer(&block_stats_address_, memory, 0), "map pinned memory");
  for (size_t slot = 0; slot < kSlots; ++slot) free_slots_.push_back(slot);
  launch_.block_stats = block_stats_address_;
  for (CUfunction function : module_.functions) LaunchKernel(function, 1);
  cu.Check(cu.cuStreamSynchronize(stream_.handle()), "run a kernel");
}

void KernelQueue::LaunchBatch() {
  const gpu::ContextScope scope(context_);
  for (; !held_.empty() && !free_slots_.empty(); held_.pop_front(), free_slots_.pop_back()) {
    Job& job = *held_.front();
    job.launched_ = Clock::now();
    try {
      LaunchJob(job, free_slots_.back());
    } catch (const Error& error) {
      // The job may be another group's than the one that polls.
      job.failure_ = error;
    }
  }
  next_batch_ = Clock::now() + kBatchInterval;
}

void KernelQueue::LaunchJob(Job& job, size_t slot) {
  job.slot_ = slot;
  launch_.arithmetic = job.arithmetic_;
  launch_.block_stats =
      block_stats_address_ + (slot * module_.resident_blocks * sizeof(KernelStats));
  launch_.pieces = 0;
  launch_.tiles = 0;
  launch_.kept_stats = 0;
  for (const GpuPiece& piece : job.pieces_) Add(piece);
  Flush();
  job.blocks_ = launch_.kept_stats;
  job.mark_ = stream_.Mark();
}

void KernelQueue::Add(const GpuPiece& piece) {
  if (piece.counts != launch_.operands ||
      size_t{launch_.pieces + 1} * launch_.stride() > launch_.words.size()) {
    Flush();
  }
  launch_.operands = piece.counts;
  const uint32_t tile =
      kKernels.at(ChooseKernel(launch_.arithmetic, launch_.operands)).tile_elements;
  launch_.tiles += (piece.count + tile - 1) / tile;
  uint64_t* words = &launch_.words.at(size_t{launch_.pieces++} * launch_.stride());
  uint64_t low_bits = 0;
  for (size_t index = kAddresses; const Operand& operand : piece.operands)
    low_bits |= words[index++] = operand.address;
  words[kEndTile] = launch_.tiles;
  words[kCount] = piece.count;
  words[kFirstSource] = piece.first_source;
  words[kFlags] = (piece.measured ? kMeasured : 0) | (low_bits % kVectorBytes == 0 ? kAligned : 0);
}

void KernelQueue::Flush() {
  if (launch_.tiles != 0) {
    const uint32_t blocks = std::min<uint64_t>(launch_.tiles, module_.resident_blocks);
    LaunchKernel(module_.functions.at(ChooseKernel(launch_.arithmetic, launch_.operands)), blocks);
    launch_.kept_stats = std::max(launch_.kept_stats, blocks);
  }
  launch_.pieces = 0;
  launch_.tiles = 0;
}

void KernelQueue::LaunchKernel(CUfunction function, uint32_t blocks) {
  const gpu::Driver& cu = *context_.driver;
  void* parameter = &launch_;
  cu.Check(cu.cuLaunchKernel(function, blocks, 1, 1, kBlockThreads, 1, 1, 0, stream_.handle(),
                             &parameter, nullptr),
           "launch a kernel");
}

}  // namespace gradbus::engine::cuda
