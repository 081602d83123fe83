#include "daemon/queue/messages/matcher.h"

#include "base/error.h"

namespace gradbus::queue {
namespace {

void CheckAgreement(const Message& send, const Message& receive) {
  const auto check = [&](const char* what, auto sent, auto expected) {
    if (sent == expected) return;
    throw Error(
        ErrorCode::kMismatch,
        fmt::format("ranks disagree on the {} of the message from rank {} to rank {} with "
                    "tag {}: the sender passed {} but the receiver passed {}; pass the same "
                    "on both",
                    what, send.rank, receive.rank, send.envelope.tag, sent, expected),
        RankList::Of(OnlyRank(send.rank) | OnlyRank(receive.rank)));
  };
  const auto memory = [](const Message& side) {
    return std::string_view(side.gpu == kHost ? "host memory" : "GPU memory");
  };
  check("type", send.envelope.type, receive.envelope.type);
  check("element count", send.envelope.count, receive.envelope.count);
  check("kind of memory", memory(send), memory(receive));
}

}  // namespace

std::string Describe(const Message& message) {
  const Envelope& envelope = message.envelope;
  return fmt::format(
      "the {} of rank {} {} {} with tag {}", envelope.kind, message.rank,
      message.is_send() ? "to" : "from",
      envelope.peer == kAnySource ? "any rank" : fmt::format("rank {}", envelope.peer),
      envelope.tag);
}

Message* Matcher::Match(Message& message) {
  const bool sends = message.is_send();
  Messages& others = sends ? receives_ : sends_;
  const auto found = sends ? FindReceive(message) : FindSend(message);
  if (found == others.end()) {
    const Key key = {message.receiver(), message.envelope.tag, message.sender(), ++arrivals_};
    (sends ? sends_ : receives_).emplace(key, &message);
    return nullptr;
  }
  Message* other = others.extract(found).mapped();
  CheckAgreement(sends ? message : *other, sends ? *other : message);
  return other;
}

Matcher::Messages::iterator Matcher::FindReceive(const Message& send) {
  auto earliest = receives_.end();
  for (const int sender : {send.rank, kAnySource}) {
    const auto first = receives_.lower_bound({send.receiver(), send.envelope.tag, sender, 0});
    if (first == receives_.end()) continue;
    const uint64_t order = std::get<3>(first->first);
    if (first->first == Key(send.receiver(), send.envelope.tag, sender, order) &&
        (earliest == receives_.end() || order < std::get<3>(earliest->first))) {
      earliest = first;
    }
  }
  return earliest;
}

Matcher::Messages::iterator Matcher::FindSend(const Message& receive) {
  const int wanted = receive.sender();
  auto earliest = sends_.end();
  // This visits the first send of each sender.
  for (int from = wanted;;) {
    const auto first = sends_.lower_bound({receive.rank, receive.envelope.tag, from, 0});
    if (first == sends_.end()) break;
    const auto [receiver, tag, sender, order] = first->first;
    if (receiver != receive.rank || tag != receive.envelope.tag) break;
    if (wanted != kAnySource) return sender == wanted ? first : sends_.end();
    if (earliest == sends_.end() || order < std::get<3>(earliest->first)) earliest = first;
    from = sender + 1;
  }
  return earliest;
}

void Matcher::Remove(int rank) {
  for (Messages* messages : {&sends_, &receives_})
    std::erase_if(*messages, [rank](const auto& entry) { return entry.second->rank == rank; });
}

}  // namespace gradbus::queue
