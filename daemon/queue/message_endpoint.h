#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/clock.h"
#include "base/gpu.h"
#include "base/operation.h"

namespace gradbus {

// A send or a receive that a rank has posted, after its session has checked it.
struct PostedMessage {
  uint64_t number = 0;  // Among the rank's messages, from 1.
  uint32_t index = 0;   // Its place in the rank's mailbox.
  Envelope envelope;
  std::byte* memory = nullptr;  // Null if it is staged or empty.
  int gpu = kHost;
  bool eager = false;  // The rank has copied it to `memory` already, which few at a time can be.
};

// The mailbox of a rank on this node, from which the queue takes messages and to which it reports
// their progress. Only the event loop calls it, and nothing blocks.
class MessageEndpoint {
 public:
  struct Post {
    PostedMessage message;
    // If this is set, the message is not new, and somebody has begun to wait for it.
    std::optional<Milliseconds> timeout;
  };
  // A staging slot, and the event with which the rank was asked to fill or drain it.
  struct Slot {
    std::byte* data = nullptr;
    uint64_t event = 0;
  };

  virtual ~MessageEndpoint() = default;

  // Returns the rank's next post, if any. A message's memory stays valid until Complete(), or until
  // the rank has failed. Throws if the rank posted something invalid.
  virtual std::optional<Post> NextPost() = 0;
  virtual bool StreamArrived(const PostedMessage& message) const = 0;
  // Must be called before the message's memory is written. If it returns false, the rank has given
  // up on the daemon and takes that memory to be untouched.
  virtual bool NoteMatched(const PostedMessage& message) = 0;

  // These start to move one slot's worth of a staged message, from `offset`. The first asks the
  // rank for the bytes, and the caller returns that slot. The second hands `data` to the rank. Both
  // return nothing if no slot is free or if, unless it is `needed`, few are.
  virtual std::optional<Slot> Fill(const PostedMessage& message, uint64_t offset, bool needed) = 0;
  virtual std::optional<Slot> Drain(const PostedMessage& message, uint64_t offset,
                                    std::span<const std::byte> data, bool needed) = 0;
  virtual bool IsHandled(const Slot& slot) const = 0;
  virtual void Return(const Slot& filled) = 0;

  // Signals the message's fence.
  virtual void Complete(const PostedMessage& message, int source) = 0;
};

}  // namespace gradbus
