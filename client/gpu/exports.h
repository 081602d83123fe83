#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <utility>
#include <vector>

#include "client/connection.h"
#include "client/gpu/pointer.h"
#include "gpu/driver.h"
#include "shm/channel.h"

namespace gradbus::client {

// The trainer's GPU memory that the daemon has mapped. Each allocation is exported when an
// operation first names it, and is checked against the driver every time after that.
// Any thread may call it.
class Exports {
 public:
  struct Location {
    shm::BufferRef ref;  // Says "staged" for memory that cannot be exported.
    bool fits = true;
  };

  // One allocation, or one mapping of a virtual-memory range.
  struct Extent {
    Range addresses;
    GpuPointer identity;

    bool operator==(const Extent&) const = default;
  };

  explicit Exports(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  // Forgets what the last daemon had mapped.
  void Reconnect(std::shared_ptr<Connection> connection);

  // Keeps Unshare() away from Locate() until the operation is published.
  std::shared_lock<std::shared_mutex> Hold() { return std::shared_lock(submitting_); }

  // These need `context` to be current. Locate() waits for the daemon only if the memory is new.
  Location Locate(const gpu::Context& context, const GpuPointer& pointer, Range addresses);
  // Returns the buffer's number, for the caller to release.
  uint64_t ShareStaging(const gpu::Context& context, Range addresses);

  // Has the daemon unmap the allocation at `address`, or every one if that is 0, and waits for it.
  void Unshare(uintptr_t address);
  // Has the daemon unmap what the trainer has freed without a word.
  void Sweep();

 private:
  struct Export {
    std::vector<Extent> extents;
    uint64_t buffer = shm::kStagedBuffer;
  };

  void FindExtents(const gpu::Driver& cu, const GpuPointer& pointer, Range addresses);
  uint64_t TryShare(const gpu::Context& context);
  uint64_t Share(const gpu::Context& context, std::span<const Extent> extents, bool staging);
  template <class Predicate>
  void ReleaseIf(Predicate predicate);
  void ReleaseFreed();

  std::shared_ptr<Connection> connection_;
  std::shared_mutex submitting_;
  std::mutex mutex_;
  // By their first and last address. Tensors that span different mappings of a range have an
  // export each, since the daemon needs a tensor's addresses to be consecutive.
  std::map<std::pair<uint64_t, uint64_t>, Export> exports_;
  std::vector<Extent> extents_;  // Of the memory being located.
  bool ever_shared_ = false;
};

}  // namespace gradbus::client
