#pragma once

#include <cstdint>
#include <list>
#include <string>

#include "daemon/queue/message_endpoint.h"

namespace gradbus::queue {

// An open send or receive, as this node knows it. Only the send of a rank on another node is known
// here, and only if its receiver is on this one.
struct Message : PostedMessage {
  enum class State : uint8_t {
    kArriving,  // Its stream, or that of an earlier message with its peer and tag, has yet to come.
    kUnmatched,
    kMatched,
  };

  bool is_send() const { return envelope.kind == OpKind::kSend; }
  int sender() const { return is_send() ? rank : envelope.peer; }
  int receiver() const { return is_send() ? envelope.peer : rank; }

  int rank = 0;
  MessageEndpoint* mailbox = nullptr;  // Null if the rank is on another node.
  State state = State::kArriving;
  Time posted;
  Time awaited = kNever;  // When somebody began to wait for it.
  Time deadline = kNever;
  Milliseconds timeout{};

  // The rest is the progress of a send, in bytes.
  uint64_t moved = 0;     // To the receiver, or to the network.
  uint64_t reported = 0;  // What the other node has confirmed or, if the send is remote, has sent.
  std::list<std::string> chunks{};  // NOLINT(readability-redundant-member-init): not yet moved.
};

// Returns text such as "the send from rank 0 to rank 1 with tag 7".
std::string Describe(const Message& message);

}  // namespace gradbus::queue
