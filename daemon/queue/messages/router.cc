#include "daemon/queue/messages/router.h"

#include <algorithm>
#include <utility>

#include "base/printable.h"

namespace gradbus::queue {
namespace {

// The data of an eager send up to this size travels to another node before it is matched.
constexpr uint64_t kMaxBytesWithAnnouncement = uint64_t{64} << 10;
constexpr size_t kMaxListedMessages = 8;
// A turn ends once this many routes have moved something, so that other groups get theirs.
constexpr int kRoutesPerTurn = 2;

void ExpectOfPeer(bool condition) {
  if (!condition) engine::ThrowBadMessage();
}

ErrorCode CodeOf(const Packet& packet) {
  ExpectOfPeer(packet.value >= static_cast<int64_t>(ErrorCode::kInvalidArgument) &&
               packet.value <= static_cast<int64_t>(ErrorCode::kGpuFailed));
  return static_cast<ErrorCode>(packet.value);
}

}  // namespace

Router::Router(Dependencies dependencies) : deps_(std::move(dependencies)) {}

Router::~Router() {
  if (link() != nullptr) link()->MonitorForMessages(false);
}

int Router::RemoteNodeOf(int rank) const {
  return deps_.members.IsRemote(rank) ? link()->topology().node_of[rank] : -1;
}

bool Router::Advance(Time now) {
  bool advanced = link() != nullptr && ReadPackets(now);
  for (const MemberTable::Entry* entry : deps_.members.local()) {
    RankEndpoint* endpoint = entry->endpoint;
    if (MessageEndpoint* mailbox = endpoint != nullptr ? endpoint->mailbox() : nullptr)
      advanced |= ReadPosts(entry->rank, *mailbox, now);
  }
  if (!arriving_.empty()) advanced |= AdmitArrivals(now);
  if (!busy_routes_.empty()) advanced |= AdvanceRoutes(now);
  if (now >= next_deadline_) CheckDeadlines(now);
  if (link() == nullptr) return advanced;
  GreetContacts();
  if (!open_.empty()) CheckContacts(now);
  link()->MonitorForMessages(!open_.empty());
  return advanced;
}

bool Router::ReadPosts(int rank, MessageEndpoint& mailbox, Time now) {
  const auto next = [&] {
    try {
      std::optional<MessageEndpoint::Post> post = mailbox.NextPost();
      if (post && !post->timeout) CheckEnvelope(post->message.envelope, deps_.members.world_size());
      return post;
    } catch (const Error& error) {
      throw Error(error.code(), fmt::format("{}: {}", deps_.members.Describe(rank), error.what()),
                  RankList::Of(OnlyRank(rank)));
    }
  };
  constexpr int kPostsPerTurn = 256;
  for (int read = 0; read < kPostsPerTurn; ++read) {
    const std::optional<MessageEndpoint::Post> post = next();
    if (!post) return read != 0;
    if (!post->timeout) {
      Open(rank, mailbox, post->message, now);
    } else if (const auto found = open_.find(KeyOf(rank, post->message.number));
               found != open_.end()) {
      Message& message = found->second;
      message.awaited = now;
      message.timeout = *post->timeout;
      message.deadline = now + message.timeout;
      next_deadline_ = std::min(next_deadline_, message.deadline);
    }
  }
  return true;
}

void Router::Open(int rank, MessageEndpoint& mailbox, const PostedMessage& posted, Time now) {
  Message& message = open_[KeyOf(rank, posted.number)];
  static_cast<PostedMessage&>(message) = posted;
  message.rank = rank;
  message.mailbox = &mailbox;
  message.posted = now;
  if (message.gpu != kHost) deps_.members[rank].gpu = message.gpu;
  CheckPeer(message);
  const int peer = message.envelope.peer;
  if (peer != kAnySource && RemoteNodeOf(peer) >= 0) link()->Contact(RemoteNodeOf(peer));
  const Sequence sequence = {rank, message.is_send(), message.envelope.peer, message.envelope.tag};
  if (message.gpu == kHost && !arriving_.contains(sequence)) return Admit(message, now);
  arriving_[sequence].push_back(&message);
}

bool Router::AdmitArrivals(Time now) {
  bool admitted = false;
  for (auto next = arriving_.begin(); next != arriving_.end();) {
    std::deque<Message*>& waiting = next->second;
    for (; !waiting.empty(); waiting.pop_front()) {
      Message& first = *waiting.front();
      if (first.gpu != kHost && !first.mailbox->StreamArrived(first)) break;
      Admit(first, now);
      admitted = true;
    }
    next = waiting.empty() ? arriving_.erase(next) : std::next(next);
  }
  return admitted;
}

void Router::Admit(Message& message, Time now) {
  message.state = Message::State::kUnmatched;
  if (RemoteNodeOf(message.receiver()) >= 0) return Announce(message);
  Message* other = matcher_.Match(message);
  if (other == nullptr) return;
  Message* send = message.is_send() ? &message : other;
  Message* receive = message.is_send() ? other : &message;
  if (send->mailbox == nullptr) {
    SendPacket(*link(), RemoteNodeOf(send->rank),
               {Packet::Type::kAccept, send->rank, send->number, receive->gpu});
  }
  Start({send, receive, receive->gpu, now});
}

void Router::Announce(Message& send) const {
  const int node = RemoteNodeOf(send.receiver());
  SendPacket(*link(), node, {Packet::Type::kAnnounce, send.rank, send.number, send.gpu},
             engine::Pack(send.envelope));
  if (!send.eager || send.envelope.bytes() > kMaxBytesWithAnnouncement) return;
  send.moved = send.envelope.bytes();
  SendPacket(*link(), node, {Packet::Type::kData, send.rank, send.number},
             {reinterpret_cast<const char*>(send.memory), send.moved});
}

void Router::Start(const Route::Match& match) {
  for (Message* side : {match.send, match.receive}) {
    if (side == nullptr) continue;
    side->state = Message::State::kMatched;
    // The deadline now bounds the wait for the peer's data.
    if (side->deadline != kNever) side->deadline = match.when + side->timeout;
    if (side->mailbox != nullptr && !side->mailbox->NoteMatched(*side))
      throw deps_.members.Blame(ErrorCode::kDaemonLost, side->rank, kGaveUp.cause);
  }
  Route& route = RouteOf(match.send->rank, match.send->receiver());
  if (route.empty()) busy_routes_.push_back(&route);
  route.Add(match);
}

Route& Router::RouteOf(int sender, int receiver) {
  const int remote_node = std::max(RemoteNodeOf(sender), RemoteNodeOf(receiver));
  return routes_.try_emplace({sender, receiver}, deps_.routes, sender, receiver, remote_node)
      .first->second;
}

bool Router::AdvanceRoutes(Time now) {
  int advanced = 0;
  for (size_t left = busy_routes_.size(); left != 0 && advanced < kRoutesPerTurn; --left) {
    Route* route = busy_routes_.front();
    const bool moved = route->Advance(now);
    const std::optional<Route::Match> finished = route->TakeFinished();
    if (finished) Complete(*finished, now);
    if (moved || finished) ++advanced;
    busy_routes_.pop_front();
    if (!route->empty()) busy_routes_.push_back(route);
  }
  return advanced != 0;
}

void Router::Complete(const Route::Match& match, Time now) {
  const Message& send = *match.send;
  OpRecord record;
  for (const Message* side : {match.receive, match.send}) {
    if (side == nullptr || side->mailbox == nullptr) continue;
    side->mailbox->Complete(*side, send.rank);
    if (side->memory == nullptr || side->eager)
      deps_.members[side->rank].staged_bytes += send.envelope.bytes();
    record.kind = side->envelope.kind;
  }
  record.number = ++completed_;
  record.bytes = send.envelope.bytes();
  const Time received = match.receive != nullptr ? match.receive->posted : match.when;
  record.arrivals = {{0, send.posted}, {1, received}};
  record.opened = std::min(send.posted, received);
  record.engine = now - record.last_arrival();
  record.finished = now;
  record.gpu = match.gpu;
  record.message = {send.rank, send.receiver(), send.envelope.tag};
  if (match.receive != nullptr) open_.erase(KeyOf(match.receive->rank, match.receive->number));
  open_.erase(KeyOf(send.rank, send.number));
  deps_.on_success(record);
}

bool Router::ReadPackets(Time now) {
  bool any = false;
  while (std::optional<engine::MessageLink::Received> packet = link()->TakePacket()) {
    OnPacket(packet->node, std::move(packet->bytes), now);
    any = true;
  }
  return any;
}

void Router::GreetContacts() {
  for (; greeted_ < link()->contacts().size(); ++greeted_) {
    for (const MemberTable::Entry* entry : deps_.members.local()) {
      if (const auto gone = departed_.find(entry->rank); gone != departed_.end())
        SendDeparture(link()->contacts()[greeted_], entry->rank, gone->second);
    }
  }
}

void Router::CheckContacts(Time now) {
  const plan::Topology& topology = link()->topology();
  const auto from_anybody = [](const auto& entry) {
    return entry.second.envelope.peer == kAnySource;
  };
  // Such a receive fails once all other ranks have gone, which only their own nodes can tell.
  if (closing_ && std::ssize(link()->contacts()) < topology.nodes() - 1 &&
      std::ranges::any_of(open_, from_anybody)) {
    for (int node = 0; node < topology.nodes(); ++node) {
      if (node != topology.here) link()->Contact(node);
    }
  }
  for (const int node : link()->contacts()) {
    const Error* loss = link()->LossOf(node);
    // A node also hangs up after a failure, which is then the better cause.
    const bool gone = closing_ && !remote_failure_ && link()->HasHungUp(node);
    if ((loss == nullptr && !gone) || !lost_nodes_.insert(node).second) continue;
    // The node's last packets may finish a message.
    while (AdvanceRoutes(now)) {
    }
    const RankSet ranks = topology.RanksOn(node);
    const Error cause = loss != nullptr
                            ? *loss
                            : Error(ErrorCode::kRankLost,
                                    fmt::format("{} left the group", topology.Describe(ranks)),
                                    RankList::Of(ranks));
    for (const int rank : Members(ranks)) Forget(rank, cause);
  }
}

void Router::OnPacket(int node, std::string bytes, Time now) {
  std::string_view body = bytes;
  Packet packet;
  engine::Unpack(body, packet);
  const auto is_rank = [&](int64_t rank) { return rank >= 0 && rank < deps_.members.world_size(); };
  ExpectOfPeer(is_rank(packet.rank));
  switch (packet.type) {
    case Packet::Type::kAnnounce:
      return OnAnnouncement(node, packet, body, now);
    case Packet::Type::kEngine: {
      ExpectOfPeer(is_rank(packet.value));
      const auto receiver = static_cast<int>(packet.value);
      const auto [here, there] =
          std::ranges::minmax({RemoteNodeOf(packet.rank), RemoteNodeOf(receiver)});
      ExpectOfPeer(here < 0 && there == node);
      return RouteOf(packet.rank, receiver).OnEngineMessage(packet.topic, packet.number, body);
    }
    case Packet::Type::kDeparted:
      ExpectOfPeer(RemoteNodeOf(packet.rank) == node);
      // The packets before this one may have finished that rank's last messages.
      while (AdvanceRoutes(now)) {
      }
      return Forget(packet.rank,
                    {CodeOf(packet), Printable(body), RankList::Of(OnlyRank(packet.rank))});
    case Packet::Type::kFailed: {
      RankList ranks;
      engine::Unpack(body, ranks);
      remote_failure_.emplace(CodeOf(packet), Printable(body), RankList::Of(ranks.Listed()));
      while (AdvanceRoutes(now)) {
      }
      return;
    }
    default:
      return OnProgress(node, packet, std::move(bytes), now);
  }
}

void Router::OnAnnouncement(int node, const Packet& packet, std::string_view body, Time now) {
  Envelope envelope;
  engine::Unpack(body, envelope);
  CheckEnvelope(envelope, deps_.members.world_size());
  const uint64_t key = KeyOf(packet.rank, packet.number);
  ExpectOfPeer(envelope.kind == OpKind::kSend && RemoteNodeOf(packet.rank) == node &&
               RemoteNodeOf(envelope.peer) < 0 && packet.value >= kHost &&
               packet.value <= INT16_MAX && !open_.contains(key) &&
               open_.size() < size_t{kMaxOpenMessages} * deps_.members.world_size());
  Message& send = open_[key];
  send.number = packet.number;
  send.envelope = envelope;
  send.gpu = static_cast<int>(packet.value);
  send.rank = packet.rank;
  send.posted = now;
  CheckPeer(send);
  Admit(send, now);
}

void Router::OnProgress(int node, const Packet& packet, std::string bytes, Time now) {
  const auto found = open_.find(KeyOf(packet.rank, packet.number));
  // The sender may have left meanwhile.
  if (found == open_.end()) return ExpectOfPeer(departed_.contains(packet.rank));
  Message& send = found->second;
  const bool local = send.mailbox != nullptr;
  ExpectOfPeer(send.is_send() && RemoteNodeOf(local ? send.receiver() : send.rank) == node);
  if (packet.type == Packet::Type::kAccept) {
    ExpectOfPeer(local && send.state == Message::State::kUnmatched && packet.value >= kHost &&
                 packet.value <= INT16_MAX && (packet.value == kHost) == (send.gpu == kHost));
    Start({&send, nullptr, static_cast<int>(packet.value), now});
  } else if (packet.type == Packet::Type::kConfirm) {
    send.reported = packet.value;
  } else {
    ExpectOfPeer(packet.type == Packet::Type::kData && !local &&
                 send.chunks.size() <= Route::kNetworkWindow);
    send.reported += bytes.size() - sizeof(Packet);
    send.chunks.push_back(std::move(bytes));
  }
}

void Router::SendDeparture(int node, int rank, const Error& cause) const {
  SendPacket(*link(), node, {Packet::Type::kDeparted, rank, 0, static_cast<int64_t>(cause.code())},
             cause.message());
}

void Router::Remove(int rank, const Error& cause) {
  if (link() != nullptr) {
    GreetContacts();
    for (const int node : link()->contacts()) SendDeparture(node, rank, cause);
  }
  Forget(rank, cause);
}

void Router::ReportFailure(const Error& cause) const {
  if (link() == nullptr) return;
  for (const int node : link()->contacts()) {
    SendPacket(*link(), node, {Packet::Type::kFailed, 0, 0, static_cast<int64_t>(cause.code())},
               engine::Pack(cause.ranks()) + cause.message());
  }
}

void Router::Forget(int rank, const Error& cause) {
  if (!departed_.emplace(rank, cause).second) return;
  for (const auto& [ends, route] : routes_) {
    if ((ends.first == rank || ends.second == rank) && !route.empty()) throw Error(cause);
  }
  matcher_.Remove(rank);
  std::erase_if(arriving_, [rank](const auto& entry) { return std::get<0>(entry.first) == rank; });
  std::erase_if(open_, [rank](const auto& entry) { return entry.second.rank == rank; });
  for (const auto& [key, message] : open_) {
    if (message.state != Message::State::kMatched) CheckPeer(message);
  }
}

void Router::CheckPeer(const Message& message) const {
  if (departed_.empty()) return;
  const bool any = message.envelope.peer == kAnySource;
  if (any && std::cmp_less(departed_.size(), deps_.members.world_size() - 1)) return;
  const auto gone = any ? departed_.begin() : departed_.find(message.envelope.peer);
  if (gone == departed_.end()) return;
  const Error& cause = gone->second;
  throw Error(cause.code(), fmt::format("{}: {}", Describe(message), cause.what()), cause.ranks());
}

void Router::CheckDeadlines(Time now) {
  std::map<int, Clock::duration> stopped;  // By rank.
  next_deadline_ = kNever;
  const Message* overdue = nullptr;
  for (auto& [key, message] : open_) {
    if (message.deadline > now) continue;
    const auto [entry, fresh] = stopped.try_emplace(message.rank);
    if (fresh)
      entry->second = deps_.members.TakeStoppedTime(OnlyRank(message.rank), message.awaited, now);
  }
  for (auto& [key, message] : open_) {
    if (message.deadline == kNever) continue;
    if (const auto entry = stopped.find(message.rank); entry != stopped.end())
      message.deadline += entry->second;
    if (message.deadline <= now && message.state == Message::State::kMatched)
      message.deadline = std::max(message.deadline, LastProgressOf(message) + message.timeout);
    next_deadline_ = std::min(next_deadline_, message.deadline);
    if (message.deadline <= now && message.deadline == next_deadline_) overdue = &message;
  }
  if (overdue != nullptr) throw TimeoutOf(*overdue);
}

Time Router::LastProgressOf(const Message& message) const {
  Time last;
  for (const auto& [ends, route] : routes_) {
    if (ends.second == message.receiver() &&
        (ends.first == message.sender() || message.sender() == kAnySource)) {
      last = std::max(last, route.last_progress());
    }
  }
  return last;
}

Error Router::TimeoutOf(const Message& message) const {
  const int peer = message.envelope.peer;
  RankSet late = OnlyRank(peer == kAnySource ? message.rank : peer);
  if (peer == kAnySource && deps_.members.world_size() > 1)
    late = AllRanks(deps_.members.world_size()) & ~late;
  const char* missing = "was not matched";
  std::string advice = "look for a stuck process or another tag";
  if (message.state == Message::State::kArriving) {
    late = OnlyRank(message.rank);
    advice = "look for a stream of that rank that is stuck in earlier work";
  } else if (message.state == Message::State::kMatched) {
    missing = "has not moved";
    advice = "look for a stuck or stopped process";
  } else {
    const auto nearly = std::ranges::find_if(open_, [&](const auto& entry) {
      const Message& other = entry.second;
      return other.state == Message::State::kUnmatched && other.is_send() != message.is_send() &&
             late[other.rank] &&
             (other.envelope.peer == message.rank || other.envelope.peer == kAnySource);
    });
    if (nearly != open_.end()) {
      late = OnlyRank(message.rank) | OnlyRank(nearly->second.rank);
      advice = fmt::format("{} is open, so check the tags", Describe(nearly->second));
    }
  }
  return {ErrorCode::kDeadlineExceeded,
          fmt::format("{} {} within {} s; {}, or raise the timeout", Describe(message), missing,
                      Seconds(message.timeout), advice),
          RankList::Of(late)};
}

bool Router::waits_for_gpu() const {
  return !arriving_.empty() || std::ranges::any_of(busy_routes_, &Route::waits_for_gpu);
}

std::vector<AwaitedMessage> Router::Awaited() const {
  std::vector<AwaitedMessage> awaited;
  for (const auto& [key, message] : open_) {
    if (message.awaited != kNever)
      awaited.push_back({message.rank, message.envelope, message.awaited});
  }
  std::ranges::sort(awaited, {}, &AwaitedMessage::since);
  awaited.resize(std::min(awaited.size(), kMaxListedMessages));
  return awaited;
}

}  // namespace gradbus::queue
