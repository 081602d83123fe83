// Stages GPU memory that the daemon cannot map.
#pragma once

#include <boost/icl/interval_map.hpp>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "client/fence_tracker.h"
#include "client/gpu/staging_area.h"
#include "client/gpu/stream_events.h"
#include "client/gpu/stream_signals.h"

namespace gradbus::client {

// The copies that one operation needs, with their offsets in its region of the staging area.
struct StagingPlan {
  static constexpr uint64_t kAlignment = 256;

  struct Copy {
    Range addresses;
    uint64_t offset = 0;
    bool written = false;
  };

  // Adds a copy of `addresses`, and returns its offset.
  uint64_t Add(Range addresses, bool written);

  std::vector<Copy> copies;
  uint64_t bytes = 0;
};

// Copies a group's GPU memory that the daemon cannot map to and from a staging area, on two streams
// of its own.
//
// Streams share hardware queues, so a wait on any of them can hold up all others. Submitting
// therefore queues no wait for a peer. Each operation has its own region of the area, which is used
// as a ring, and is copied in at once. What has to follow an operation, its copy back and the copy
// in of one that depends on it, is queued by the stager's thread once that operation has completed,
// or sooner if a stream is told to wait for it.
//
// The submitter calls it, with the context current.
class GpuStager {
 public:
  // Borrows all its arguments, which must outlive it.
  GpuStager(Connection& connection, FenceTracker& fences, DeviceContexts& devices,
            const gpu::Context& context, StreamSignals& signals);
  ~GpuStager();

  // Returns the last unfinished operation whose copy back will write into `addresses`, or 0.
  uint64_t LastWriterOf(Range addresses) const;

  // Returns the next operation's region. Past a limit, a collective reuses the regions of earlier
  // ones rather than grow the area. A message never does, since its peer may need a later one
  // first.
  shm::BufferRef FindRegion(uint64_t bytes, bool is_message);

  // Queues the operation that FindRegion() was for. It is copied in once `stream` has come this far
  // and operation `after` is done, and the daemon is then told. Outputs are copied in too, so that
  // a failure leaves them as they were.
  void Push(CUstream stream, StagingPlan plan, uint64_t offset, uint64_t after, uint64_t position,
            uint64_t sequence);

  // Holds the stream's later work until the staged operations up to `sequence` are copied back.
  void WaitForCopiesBack(CUstream stream, uint64_t sequence);

 private:
  // An operation whose copy back is not queued yet.
  struct Staged {
    CUdeviceptr AddressOf(const StagingPlan::Copy& copy) const {
      return memory->address() + region.begin + copy.offset;
    }

    uint64_t sequence = 0;
    uint64_t position = 0;
    uint64_t after = 0;
    std::shared_ptr<gpu::VirtualRange> memory;
    Range region;
    std::vector<StagingPlan::Copy> copies;
  };

  std::optional<uint64_t> FreeOffset(uint64_t bytes) const;
  // Queues all the copies that need no operation after `sequence`.
  void QueueCopies(uint64_t sequence);
  void QueueCopyIn(const Staged& staged);
  void QueueCopyBack(const Staged& staged);
  void DropOldest();
  void ReleaseAfterCopies(std::shared_ptr<gpu::VirtualRange> memory);
  void RunThread(const std::stop_token& stop);

  Connection& connection_;
  FenceTracker& fences_;
  DeviceContexts& devices_;
  const gpu::Context& context_;
  const gpu::Driver& cu_;
  StreamSignals& signals_;
  const std::shared_ptr<CUstream_st> in_;
  const std::shared_ptr<CUstream_st> out_;

  // Only the submitting thread uses these two.
  boost::icl::interval_map<uint64_t, uint64_t> writers_;  // Operations, by the addresses written.
  uint64_t last_writer_ = 0;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::unique_ptr<StagingArea> area_;
  std::deque<Staged> staged_;
  size_t copied_in_ = 0;         // How many of those have their copy in queued.
  uint64_t queued_through_ = 0;  // The highest argument of QueueCopies().
  uint64_t ring_after_ = 0;      // Regions of operations up to this one count as free.
  uint64_t reuse_after_ = 0;     // Later operations wait for this one, whose region they reuse.
  StreamEvents inputs_;
  StreamEvents copies_back_;
  std::jthread thread_;
};

}  // namespace gradbus::client
