#include "client/allocator.h"

#include <algorithm>
#include <utility>

namespace gradbus::client {

void* Allocator::Allocate(size_t bytes) {
  const UniqueFd file = shm::Segment::CreateFile("gradbus-buffer", std::max<size_t>(bytes, 1));
  Allocation allocation = {connection_.NewBufferNumber(), shm::Segment(file.get())};
  shm::Import import;
  import.buffer = allocation.buffer;
  connection_.Call(import, connection_.patience(), file.get());
  void* memory = allocation.segment.data();
  const std::scoped_lock lock(mutex_);
  allocations_.emplace(reinterpret_cast<uintptr_t>(memory), std::move(allocation));
  return memory;
}

void Allocator::Free(void* memory) {
  std::unique_lock lock(mutex_);
  const auto freed = allocations_.extract(reinterpret_cast<uintptr_t>(memory));
  lock.unlock();
  if (!freed) {
    Throw(ErrorCode::kInvalidArgument,
          "{} is no allocation of this client's; pass what gradbus_alloc returned, once", memory);
  }
  connection_.Release(freed.mapped().buffer);
}

Allocator::Location Allocator::Locate(const void* address, uint64_t bytes) const {
  const std::scoped_lock lock(mutex_);
  auto found = allocations_.upper_bound(reinterpret_cast<uintptr_t>(address));
  if (found == allocations_.begin()) return {};
  const auto& [start, allocation] = *--found;
  const uint64_t offset = reinterpret_cast<uintptr_t>(address) - start;
  // An address just past the end belongs to the allocation too, and is out of range.
  if (offset >= allocation.segment.extent()) return {};
  return {{allocation.buffer, offset}, offset + bytes <= allocation.segment.size()};
}

}  // namespace gradbus::client
