#pragma once

#include <cstdint>
#include <map>
#include <tuple>

#include "daemon/queue/messages/message.h"

namespace gradbus::queue {

// Matches sends with receives, by tag and then in order. The time that this takes grows only with
// the logarithm of the number of unmatched messages.
class Matcher {
 public:
  // Returns the earliest message that matches this one, and forgets it. If there is none, it
  // borrows `message` until a later one matches it. Throws kMismatch if the two disagree.
  Message* Match(Message& message);
  // Forgets the messages of `rank`.
  void Remove(int rank);

 private:
  // The receiver, the tag, the sender or kAnySource, and the order of arrival.
  using Key = std::tuple<int, int32_t, int, uint64_t>;
  using Messages = std::map<Key, Message*>;

  Messages::iterator FindReceive(const Message& send);
  Messages::iterator FindSend(const Message& receive);

  Messages sends_;
  Messages receives_;
  uint64_t arrivals_ = 0;
};

}  // namespace gradbus::queue
