#include "client/allocator.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>

namespace gradbus::client {
namespace {

// An idle allocation is freed once this many requests have not used it.
constexpr uint64_t kMaxIdleRequests = 1024;

// Returns how many memfds may stay open, leaving the trainer descriptors low enough for select().
size_t MaxKeptFiles() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(limit.rlim_cur / 4, 512);
}

}  // namespace

uint64_t Allocator::Share(const UniqueFd& file) {
  shm::Import import;
  import.buffer = connection_->NewBufferNumber();
  import.cpu = sched_getcpu();
  connection_->Call(import, connection_->timeout(), file.get());
  return import.buffer;
}

void* Allocator::Allocate(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  UniqueFd file = shm::Segment::CreateSparseFile("gradbus-buffer", bytes);
  Allocation allocation = {shm::kStagedBuffer, std::make_shared<HostBuffer>(file.get())};
  const std::shared_lock connected(connection_mutex_);
  // The daemon checks its quotas before any page is taken.
  allocation.buffer = Share(file);
  try {
    shm::Segment::Commit(file.get(), bytes);
  } catch (const Error&) {
    connection_->Release(allocation.buffer);
    throw;
  }
  void* memory = allocation.memory->segment().data();
  const size_t max_kept = MaxKeptFiles();
  const std::scoped_lock lock(mutex_);
  if (kept_files_ < max_kept) {
    ++kept_files_;
    allocation.memory->KeepFile(std::move(file));
  }
  allocations_.emplace(reinterpret_cast<uintptr_t>(memory), std::move(allocation));
  return memory;
}

void* Allocator::AllocatePooled(size_t bytes) {
  std::unique_lock lock(mutex_);
  ++pool_requests_;
  while (!idle_.empty() && pool_requests_ - idle_[0].since > kMaxIdleRequests) {
    void* expired = idle_[0].memory;
    idle_.erase(idle_.begin());
    allocations_.at(reinterpret_cast<uintptr_t>(expired)).pooled = false;
    lock.unlock();
    Free(expired);
    lock.lock();
  }
  // Among equal sizes, the one freed last is the likeliest to be in the cache.
  const auto waste = [&](const Idle& idle) {
    return idle.bytes < bytes ? SIZE_MAX : idle.bytes - bytes;
  };
  const auto best = std::ranges::min_element(idle_.rbegin(), idle_.rend(), {}, waste);
  if (best != idle_.rend() && waste(*best) <= bytes / 4) {
    void* memory = best->memory;
    idle_.erase(std::prev(best.base()));
    return memory;
  }
  lock.unlock();
  void* memory = Allocate(bytes);
  lock.lock();
  allocations_.at(reinterpret_cast<uintptr_t>(memory)).pooled = true;
  return memory;
}

void Allocator::Reconnect(std::shared_ptr<Connection> connection) {
  const std::scoped_lock lock(connection_mutex_, mutex_);
  connection_ = std::move(connection);
  for (auto& [address, allocation] : allocations_) {
    allocation.buffer = shm::kStagedBuffer;
    try {
      if (allocation.memory->file()) allocation.buffer = Share(allocation.memory->file());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost daemon shows in the next call.
    }
  }
}

void Allocator::Withdraw(const Connection& connection, const std::set<uint64_t>& buffers) {
  const std::scoped_lock lock(connection_mutex_, mutex_);
  if (&connection != connection_.get()) return;
  for (auto& [address, allocation] : allocations_) {
    if (allocation.buffer == shm::kStagedBuffer || !buffers.contains(allocation.buffer)) continue;
    allocation.memory->MoveToNewFile();
    allocation.buffer = shm::kStagedBuffer;
  }
}

void Allocator::Free(void* memory) {
  const std::shared_lock connected(connection_mutex_);
  std::unique_lock lock(mutex_);
  const auto found = allocations_.find(reinterpret_cast<uintptr_t>(memory));
  if (found == allocations_.end() || std::ranges::count(idle_, memory, &Idle::memory) != 0) {
    Throw(ErrorCode::kInvalidArgument,
          "{} is no allocation of this client's; pass what gradbus_alloc returned, once", memory);
  }
  if (found->second.pooled)
    return idle_.push_back({memory, found->second.memory->segment().size(), pool_requests_});
  const auto freed = allocations_.extract(found);
  if (freed.mapped().memory->file()) --kept_files_;
  lock.unlock();
  if (freed.mapped().buffer != shm::kStagedBuffer) connection_->Release(freed.mapped().buffer);
}

Allocator::Location Allocator::Locate(const void* address, uint64_t bytes) const {
  const std::scoped_lock lock(mutex_);
  auto found = allocations_.upper_bound(reinterpret_cast<uintptr_t>(address));
  if (found == allocations_.begin()) return {};
  const auto& [start, allocation] = *--found;
  const uint64_t offset = reinterpret_cast<uintptr_t>(address) - start;
  const shm::Segment& segment = allocation.memory->segment();
  // An address just past the end belongs to the allocation too, and is out of range.
  if (offset >= segment.extent()) return {};
  const bool fits = offset + bytes <= segment.size();
  if (allocation.buffer != shm::kStagedBuffer) return {{allocation.buffer, offset}, fits, nullptr};
  if (fits) return {{}, true, allocation.memory};
  return {{shm::kOverrunBuffer, segment.size() - std::min(offset, segment.size())}, false, nullptr};
}

}  // namespace gradbus::client
