#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "daemon/engine/transport.h"

namespace gradbus::engine::net {

// What precedes each message on a data connection. A change needs a new peer protocol.
struct FrameHeader {
  uint64_t number = 0;
  uint32_t bytes = 0;
  Connections::Topic topic = Connections::Topic::kPing;
  uint8_t wants_receipt = 0;
  uint16_t unused = 0;
};
static_assert(sizeof(FrameHeader) == 16);

struct Frame {
  std::span<const std::byte> payload() const {
    return pending != nullptr ? borrowed : std::as_bytes(std::span(owned));
  }

  FrameHeader header;
  std::string owned;
  // A frame that borrows its payload subtracts 1 from `pending` once it needs that no more.
  std::span<const std::byte> borrowed{};  // NOLINT(readability-redundant-member-init)
  int* pending = nullptr;
};

// Moves frames between this node and the others of one group, in order. It connects to a node when
// there is something to send. Only the event loop calls it.
class Endpoints {
 public:
  // These are never called from within Send().
  class Listener {
   public:
    virtual ~Listener() = default;

    // Returns where the payload of a node's next frame goes. If it throws, the connection breaks.
    virtual std::span<std::byte> OnHeader(int node, const FrameHeader& header) = 0;
    virtual void OnPayload(int node) = 0;
    // Says that a borrowed payload has been sent.
    virtual void OnSent() = 0;
    // Says that nothing more will come from a node, or reach it.
    virtual void OnBroken(int node, const std::string& cause) = 0;
  };

  virtual ~Endpoints() = default;

  virtual Time Now() const = 0;
  // Borrows the listener. It must be called first.
  virtual void Listen(Listener& listener) = 0;
  virtual void Send(int node, Frame frame) = 0;
};

}  // namespace gradbus::engine::net
