#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <shared_mutex>
#include <span>
#include <string_view>
#include <vector>

#include "client/connection.h"
#include "client/gpu/pointer.h"
#include "gpu/driver.h"
#include "shm/channel.h"

namespace gradbus::client {

// Shares the trainer's GPU memory with the daemon. Each allocation is exported when an operation
// first names it, and is checked against the driver every time after that. Any thread may call it.
class Exports {
 public:
  struct Location {
    shm::BufferRef ref;     // May name kStagedBuffer or kOverrunBuffer.
    bool mappable = false;  // The daemon may map this memory, even if this tensor is staged.
  };

  explicit Exports(std::shared_ptr<Connection> connection);
  ~Exports();

  // Switches to a restarted daemon, and forgets what the last one had mapped.
  void Reconnect(std::shared_ptr<Connection> connection);

  // Keeps the buffers that Locate() returns from being released until the operation is published.
  std::shared_lock<std::shared_mutex> Hold();

  // Returns the daemon's buffer for `addresses`. It waits for the daemon only if the memory is new,
  // and warns once of each cause of staging. Here and below, `context` must be current.
  Location Locate(const gpu::Context& context, const GpuPointer& pointer, Range addresses,
                  size_t element_bytes);
  // Returns the buffer of memory that has been located before, or nothing if that has been freed
  // since. It calls neither CUDA nor the daemon.
  std::optional<shm::BufferRef> Lookup(Range addresses);
  // Shares a staging area, and returns its buffer number for the caller to release.
  uint64_t ShareStaging(const gpu::Context& context, Range addresses);

  // Has the daemons of all the process's clients unmap what they have of `addresses`, and waits for
  // that. With `synchronize` it first waits for the work on that GPU, as it must for an allocator,
  // which may free memory as soon as a stream waits for the last operation on it.
  static void UnshareEverywhere(Range addresses, bool synchronize);

  // Has the daemon unmap what the trainer has freed without unsharing it. Each call checks some of
  // the exports, and holds no lock while it asks the driver.
  void Sweep();

 private:
  // One allocation, or one mapping of a virtual-memory range.
  struct Extent {
    Range addresses;
    GpuPointer identity;

    bool operator==(const Extent&) const = default;
  };

  // Consecutive extents, which the daemon maps side by side.
  struct Export {
    Range addresses() const { return {extents[0].addresses.begin, extents.back().addresses.end}; }

    const gpu::Context* context = nullptr;
    std::vector<Extent> extents;
    uint64_t buffer = shm::kStagedBuffer;
  };

  enum class StagingCause : uint8_t { kNoHandle, kNotShared, kScattered, kRefused, kMisaligned };

  void FindExtents(const gpu::Driver& cu, const GpuPointer& pointer, Range addresses);
  const Export* FindExport() const;
  const Export& AddExport(const gpu::Context& context);
  uint64_t Share(const gpu::Context& context, std::span<const Extent> extents, bool staging);
  Location StageAndWarn(StagingCause cause, std::string_view explanation);
  template <class Predicate>
  void ReleaseIf(Predicate predicate);
  void ReleaseSuperseded();
  void Unshare(Range addresses);
  const gpu::Context* ContextOf(Range addresses);

  std::shared_mutex submitting_;
  std::mutex mutex_;
  std::shared_ptr<Connection> connection_;
  // The exports, by their first address. They may overlap, since the daemon needs a tensor's
  // addresses to be consecutive. But none lies within another, so there are no more of them than
  // extents.
  std::map<uint64_t, Export> exports_;
  std::vector<uint64_t> superseded_;  // Buffers that a submission in progress may still name.
  std::atomic<bool> any_superseded_ = false;
  std::set<const gpu::Context*> contexts_;
  std::vector<Extent> extents_;  // The extents of the memory being located.
  uint64_t sweep_from_ = 0;
  std::set<StagingCause> warned_;
};

}  // namespace gradbus::client
