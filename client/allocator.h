#pragma once

#include <cstdint>
#include <map>
#include <mutex>

#include "client/connection.h"
#include "shm/channel.h"
#include "shm/segment.h"

namespace gradbus::client {

// The memory that a client shares with its daemon. Each allocation is a memfd of its own, so the
// daemon can check tensors against its exact size. Any thread may call it.
class Allocator {
 public:
  struct Location {
    shm::BufferRef ref;  // Says "staged" for memory that is not the allocator's.
    bool fits = true;
  };

  // Borrows `connection`, which must outlive it.
  explicit Allocator(Connection& connection) : connection_(connection) {}

  void* Allocate(size_t bytes);
  void Free(void* memory);

  // Never allocates, and never waits for the daemon.
  Location Locate(const void* address, uint64_t bytes) const;

 private:
  struct Allocation {
    uint64_t buffer = 0;
    shm::Segment segment;
  };

  Connection& connection_;
  mutable std::mutex mutex_;
  std::map<uintptr_t, Allocation> allocations_;  // By address.
};

}  // namespace gradbus::client
