#include "daemon/engine/cuda/memory_pool.h"

#include <utility>

namespace gradbus::engine::cuda {

using Interval = boost::icl::interval<CUdeviceptr>;

MemoryPool::Block MemoryPool::TryAllocate(uint64_t bytes, Time since) {
  if (failure_ && failed_at_ >= since) throw Error(*failure_);
  failure_.reset();
  if (!std::exchange(requested_, true)) AllocatePool();
  for (const auto& gap : free_) {
    if (boost::icl::length(gap) < bytes) continue;
    const auto taken = Interval::right_open(gap.lower(), gap.lower() + bytes);
    free_ -= taken;
    return {new CUdeviceptr(taken.lower()), [this, taken](const CUdeviceptr* address) {
              free_ += taken;
              delete address;
            }};
  }
  return nullptr;
}

void MemoryPool::AllocatePool() {
  const std::string sequence = fmt::format("allocating memory on {}", context_.uuid);
  tasks_.Post(sequence, [this]() -> DriverTasks::FollowUp {
    try {
      const gpu::ContextScope scope(context_);
      CUdeviceptr start = 0;
      context_.driver->Check(
          context_.driver->cuMemAlloc(&start, bytes_),
          fmt::format("allocate {} bytes on {} {}", bytes_, context_.uuid, purpose_));
      return [this, start] { free_ += Interval::right_open(start, start + bytes_); };
    } catch (const Error& error) {
      return [this, error] {
        failure_ = error;
        failed_at_ = Clock::now();
        requested_ = false;
      };
    }
  });
}

}  // namespace gradbus::engine::cuda
