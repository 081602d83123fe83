// The packets that the nodes of a group exchange about its messages. Between two nodes they arrive
// in order. A change to them needs a new peer protocol.
//
// Messages are matched on the receiver's node. The sender's node announces each send there, and
// moves its data once it is accepted. A small one's data follows the announcement at once.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "daemon/engine/transport.h"
#include "daemon/engine/wire_format.h"

namespace gradbus::queue {

// The header of a packet.
struct Packet {
  enum class Type : uint32_t {
    kAnnounce,  // An Envelope follows. `value` is the sender's GPU.
    kAccept,    // `value` is the receiver's GPU.
    kData,      // The send's next bytes follow.
    kConfirm,   // The receiver has `value` bytes. On GPUs, each side says that it has all.
    kEngine,    // A message of `topic` between two GPU executors follows. `value` is the receiver.
    kDeparted,  // `rank` has gone. The error's code is `value`, and its text follows.
    kFailed,    // The group has failed on that node. A RankList follows, and then the text.
  };

  Type type = Type::kAnnounce;
  int32_t rank = 0;     // The sender.
  uint64_t number = 0;  // That of its send.
  int64_t value = 0;
  uint64_t topic = 0;
};

inline void SendPacket(engine::MessageLink& link, int node, const Packet& packet,
                       std::string_view body = {}) {
  link.SendPacket(node, engine::Pack(packet).append(body));
}

}  // namespace gradbus::queue
