#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "client/connection.h"
#include "client/host_buffer.h"
#include "shm/channel.h"

namespace gradbus::client {

// Allocates the host memory that a client shares with its daemon. Each allocation is a memfd of its
// own, so the daemon can check tensors against its exact size. Any thread may call it.
class Allocator {
 public:
  struct Location {
    shm::BufferRef ref;  // Names kStagedBuffer if the memory is not from this allocator.
    bool fits = true;
    // Set for an allocation that is staged. Holding it keeps the memory mapped after Free().
    std::shared_ptr<const HostBuffer> staged;
  };

  explicit Allocator(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  void* Allocate(size_t bytes);
  // Reuses a pooled allocation of about this size if one is idle, since a new one costs a round
  // trip and a fault for every page. Free() makes such an allocation idle.
  void* AllocatePooled(size_t bytes);
  void Free(void* memory);

  // Shares the allocations with another daemon. Those that it cannot share are staged from now on.
  void Reconnect(std::shared_ptr<Connection> connection);

  // Puts the allocations that `connection` knows as `buffers` out of its daemon's reach. They are
  // staged until Reconnect().
  void Withdraw(const Connection& connection, const std::set<uint64_t>& buffers);

  // Finds the shared buffer that holds `address`. It never allocates or waits for the daemon.
  Location Locate(const void* address, uint64_t bytes) const;

 private:
  struct Allocation {
    uint64_t buffer = 0;
    // It keeps its file for Reconnect(), if the process can spare the descriptor.
    std::shared_ptr<HostBuffer> memory;
    bool pooled = false;
  };
  struct Idle {
    void* memory;
    size_t bytes;
    uint64_t since;  // The value of pool_requests_ when it was freed.
  };

  uint64_t Share(const UniqueFd& file);

  std::shared_mutex connection_mutex_;  // Keeps Reconnect() away from Allocate() and Free().
  std::shared_ptr<Connection> connection_;
  mutable std::mutex mutex_;
  size_t kept_files_ = 0;
  std::map<uintptr_t, Allocation> allocations_;  // By address.
  std::vector<Idle> idle_;                       // Oldest first.
  uint64_t pool_requests_ = 0;
};

}  // namespace gradbus::client
