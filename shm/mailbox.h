// The layout of a mailbox: the segment through which one rank of one group sends and receives
// messages. This header is the specification. A change to it needs a new kProtocol.
//
//   +---------------+  0
//   | MailboxHeader |      counters, signals and the failure record
//   +---------------+  4096
//   | stream words  |      for each index, the words that GPU streams write and wait on
//   +---------------+
//   | descriptors   |      for each index, the open message that has it
//   +---------------+
//   | posts         |      a ring from the client: "this index is new", or "is now waited for"
//   +---------------+
//   | events        |      a ring from the daemon: "fill this slot", "drain it", or "done"
//   +---------------+
//   | slots         |      kFillSlots, kDrainSlots and kEagerSlots, which ordinary memory passes
//   +---------------+      through
//
// Messages finish in any order, so they cannot use the channel's ring. The client numbers them from
// 1 in the order of posting, and gives each an index that it reuses once it has handled the
// message's last event. That bounds both rings, so neither writer looks at a read index. The daemon
// hands out the fill and drain slots, and only to messages that are matched. The client hands out
// the eager slots, into which it copies a small message as it posts it.
//
// The client creates the segment at its first message. As with a channel, it touches each page
// first, and the daemon trusts none of it. The channel's doorbell and `revoked` serve both.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "shm/channel.h"

namespace gradbus::shm {

inline constexpr uint32_t kFillSlots = 8;
inline constexpr uint32_t kDrainSlots = 8;
inline constexpr uint32_t kFirstEagerSlot = kFillSlots + kDrainSlots;
inline constexpr uint32_t kEagerSlots = 4;

struct MailboxHeader {
  // Written by the client.
  alignas(kCacheLine) std::atomic<uint64_t> posts;  // Entries of the ring that it has written.
  std::atomic<uint64_t> handled;                    // Events that it has acted on.
  // The threads that wait for a message, and handle events meanwhile. One that stops waiting
  // decrements this and then reads `events`; the daemon writes that and then reads this.
  std::atomic<uint32_t> waiters;
  std::atomic<uint32_t> watched;  // Whether the client's thread must hear of every event.

  // Written by the daemon, except that the client may notify the signals too.
  alignas(kCacheLine) std::atomic<uint64_t> events;
  Signal waiter_signal;
  Signal thread_signal;          // Notified only if an event cannot wait for a waiter.
  std::atomic<uint32_t> failed;  // Set once, after `failure` and after the last event.

  alignas(kCacheLine) WireError failure;
};
static_assert(sizeof(MailboxHeader) <= kHeaderBytes);

// Each of these holds the number of the last message of its index that has got that far.
struct MessageWords {
  std::atomic<uint64_t> ready;  // Written by a stream of the client's.
  // The daemon sets this, reads the channel's `revoked`, and only then writes a receive's memory.
  std::atomic<uint64_t> matched;
  // After a failure, the client sets kGateOpen in it to release a stream.
  std::atomic<uint64_t> done;
};

// The buffer number of a message that lies in an eager slot. The offset is the slot's number.
inline constexpr uint64_t kEagerBuffer = UINT64_MAX - 1;

struct alignas(kCacheLine) MessageDescriptor {
  Envelope envelope;
  BufferRef memory;
  uint64_t timeout_ms = 0;  // It counts once the message is waited for.
};

// A post is an index, with this bit if the message is not new but is now waited for.
inline constexpr uint32_t kAwaitPost = uint32_t{1} << 31;

struct MessageEvent {
  enum class Type : uint8_t { kFill = 1, kDrain, kDone };

  Type type = Type::kDone;
  uint8_t slot = 0;
  uint16_t source = 0;  // Of a message that is done.
  uint32_t index = 0;
  // Where the slot's bytes begin in the message. They end with the slot or with the message.
  uint64_t offset = 0;
};

// One process's mapping of a mailbox, with accessors for the regions drawn above.
class Mailbox {
 public:
  // Each message is posted and waited for once, and the wait may be read after it is done.
  static constexpr size_t kPosts = size_t{4} * kMaxOpenMessages;
  static constexpr size_t kEvents = size_t{2} * kMaxOpenMessages;

  static size_t Bytes(StagingGeometry staging) {
    return kSlotsOffset + (size_t{kFirstEagerSlot + kEagerSlots} * staging.message_slot_bytes());
  }

  // Throws unless `file` is a sealed memfd of the right size.
  Mailbox(int file, StagingGeometry staging)
      : slot_bytes_(staging.message_slot_bytes()), segment_(file) {
    if (segment_.size() == Bytes(staging)) return;
    Throw(ErrorCode::kInvalidArgument, "the mailbox has {} bytes, but must have {}",
          segment_.size(), Bytes(staging));
  }

  MailboxHeader& header() const { return *At<MailboxHeader>(0); }
  MessageWords& words(uint32_t index) const { return At<MessageWords>(kHeaderBytes)[index]; }
  MessageDescriptor& descriptor(uint32_t index) const {
    return At<MessageDescriptor>(kDescriptorsOffset)[index];
  }
  std::atomic<uint32_t>& post(uint64_t position) const {
    return At<std::atomic<uint32_t>>(kPostsOffset)[position % kPosts];
  }
  MessageEvent& event(uint64_t position) const {
    return At<MessageEvent>(kEventsOffset)[position % kEvents];
  }
  size_t slot_bytes() const { return slot_bytes_; }
  std::byte* slot(uint32_t number) const {
    return At<std::byte>(kSlotsOffset + (number * slot_bytes_));
  }

  // Returns the part that GPU streams use.
  std::span<std::byte> stream_area() const {
    return {At<std::byte>(kHeaderBytes), At<std::byte>(kDescriptorsOffset)};
  }
  // Returns the part that the daemon may be the first to write.
  std::span<std::byte> daemon_area() const {
    return {At<std::byte>(kEventsOffset), slot(kFirstEagerSlot)};
  }

 private:
  static constexpr size_t kDescriptorsOffset =
      kHeaderBytes + (kMaxOpenMessages * sizeof(MessageWords));
  static constexpr size_t kPostsOffset =
      kDescriptorsOffset + (kMaxOpenMessages * sizeof(MessageDescriptor));
  static constexpr size_t kEventsOffset = kPostsOffset + (kPosts * sizeof(uint32_t));
  static constexpr size_t kSlotsOffset = kEventsOffset + (kEvents * sizeof(MessageEvent));

  template <class T>
  T* At(size_t offset) const {
    return reinterpret_cast<T*>(segment_.data() + offset);
  }

  size_t slot_bytes_;
  Segment segment_;
};

}  // namespace gradbus::shm
