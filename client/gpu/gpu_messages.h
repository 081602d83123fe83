#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "client/connection.h"
#include "client/gpu/device_contexts.h"
#include "client/gpu/staging_area.h"
#include "client/gpu/stream_events.h"
#include "shm/mailbox.h"

namespace gradbus::client {

// Synchronizes a group's messages with the streams of the rank's GPU, through words of the mailbox,
// which it registers with CUDA. Any thread may call it.
//
// Memory that the daemon cannot map is staged through a block of its own, so that no message waits
// for another's. A send is copied in on the caller's stream. A receive is copied back by the first
// stream that waits for it or, if a thread asks first, on a stream of this object's.
class GpuMessages {
 public:
  // Borrows `connection` and `devices`, which must outlive it.
  GpuMessages(std::shared_ptr<const shm::Mailbox> mailbox, Connection& connection,
              DeviceContexts& devices, int ordinal);
  // Frees everything once the streams are done with it. They must have been released by now.
  ~GpuMessages();

  // Throws if the stream belongs to another context, or is capturing a CUDA graph.
  void CheckStream(void* stream) const;

  // Has `stream` tell the daemon when it reaches the message, and returns where the daemon finds
  // its memory. Hold the exports until it is posted.
  shm::BufferRef Prepare(uint64_t number, uint32_t index, const Envelope& envelope,
                         const void* data, void* stream);
  // Holds the stream's later work until the message is done. `done` says that the daemon's part is.
  void Wait(uint64_t number, void* stream, bool done);
  // Returns whether a message that the daemon has completed is in the caller's memory, and starts
  // to copy it there if need be.
  bool Settle(uint64_t number);

  // Returns the messages that may not be settled.
  std::vector<uint64_t> List() const;
  // Returns whether a stream has yet to make a copy that it was told to.
  bool Copying() const;

 private:
  struct Block {
    shm::BufferRef ref;
    CUdeviceptr address = 0;
    uint64_t size = 0;
  };
  struct Entry {
    uint32_t index = 0;
    Range addresses;
    std::optional<Block> block;
    bool copies_back = false;
    // It follows the write of `ready` and then, once that is queued, the copy back. CUDA cannot see
    // that a wait depends on that write, and may otherwise schedule the wait ahead of it for ever.
    CUevent event = nullptr;
  };
  using Entries = std::map<uint64_t, Entry>;

  CUdeviceptr AddressOf(const void* word) const;
  Block TakeBlock(uint64_t bytes);
  void QueueCopyBack(Entries::iterator entry, CUstream stream);
  bool IsReached(const Entry& entry) const;
  // Forgets a few settled messages about which nobody has asked.
  void Sweep();
  void Forget(Entries::iterator entry);
  void NoteUse(CUstream stream);

  const std::shared_ptr<const shm::Mailbox> mailbox_;
  Connection& connection_;
  DeviceContexts& devices_;
  const gpu::Context& context_;
  const gpu::Driver& cu_;
  CUdeviceptr registered_ = 0;  // The device address of the mailbox's stream words.

  mutable std::mutex mutex_;
  Entries entries_;             // By number.
  std::set<uint64_t> copying_;  // Those whose copy back is queued.
  uint64_t sweep_from_ = 0;
  std::list<StagingArea> areas_;
  std::map<uint64_t, std::vector<Block>> free_blocks_;  // By size.
  CUstream own_stream_ = nullptr;
  StreamEvents uses_;
};

}  // namespace gradbus::client
