#include "daemon/queue/messages/route.h"

#include <algorithm>
#include <cstring>

#include "daemon/queue/messages/packet.h"

namespace gradbus::queue {
namespace {

// The most slots that one message takes of its sender's, and of its receiver's.
constexpr size_t kSlotWindow = 4;
// This is far more than a correct executor can be ahead by.
constexpr size_t kMaxUnreadEngineMessages = 64;
constexpr std::array kEnds = {0, 1};

}  // namespace

Route::Route(const Dependencies& dependencies, int sender, int receiver, int remote_node)
    : deps_(dependencies), sender_(sender), receiver_(receiver), remote_node_(remote_node) {
  if (remote_node_ < 0) return;
  const plan::Topology& nodes = deps_.link->topology();
  topology_ = {{nodes.names[nodes.node_of[sender]], nodes.names[nodes.node_of[receiver]]},
               {0, 1},
               nodes.node_of[sender] == remote_node_ ? 1 : 0};
}

Route::~Route() {
  if (running_) executor_->Cancel();
}

bool Route::Advance(Time now) {
  const Match& match = matches_.front();
  const bool advanced = match.send->gpu == kHost ? AdvanceOnHost(match) : AdvanceOnGpus(match);
  // The engine has timeouts of its own.
  if (advanced || running_) last_progress_ = now;
  return advanced;
}

std::optional<Route::Match> Route::TakeFinished() {
  const queue::Message& send = *matches_.front().send;
  const uint64_t bytes = send.envelope.bytes();
  if (send.moved != bytes || (remote_node_ >= 0 && send.reported != bytes)) return std::nullopt;
  Match match = std::move(matches_.front());
  matches_.pop_front();
  requested_ = 0;
  drains_.clear();
  return match;
}

bool Route::AdvanceOnHost(const Match& match) {
  queue::Message& send = *match.send;
  if (send.moved == send.envelope.bytes()) return false;
  const bool staged = send.mailbox != nullptr && send.memory == nullptr;
  const bool requested = staged && RequestFills(send);
  const std::span<const std::byte> chunk = NextChunk(send);
  if (chunk.empty() || !Deliver(match, chunk)) return requested;
  send.moved += chunk.size();
  if (staged) {
    send.mailbox->Return(fills_.front());
    fills_.pop_front();
    RequestFills(send);
  } else if (send.mailbox == nullptr) {
    send.chunks.pop_front();
    Confirm(send);
  }
  return true;
}

bool Route::RequestFills(const queue::Message& send) {
  const uint64_t before = requested_;
  while (requested_ < send.envelope.bytes() && fills_.size() < kSlotWindow) {
    const auto slot = send.mailbox->Fill(send, requested_, /*needed=*/fills_.empty());
    if (!slot) break;
    fills_.push_back(*slot);
    requested_ += deps_.staging.message_slot_bytes();
  }
  return requested_ != before;
}

std::span<const std::byte> Route::NextChunk(const queue::Message& send) const {
  const size_t bytes =
      std::min<uint64_t>(deps_.staging.message_slot_bytes(), send.envelope.bytes() - send.moved);
  if (send.mailbox == nullptr) {
    if (send.chunks.empty()) return {};
    if (send.chunks.front().size() != sizeof(Packet) + bytes) engine::ThrowBadMessage();
    return std::as_bytes(std::span(send.chunks.front())).subspan(sizeof(Packet));
  }
  if (send.memory != nullptr) return {send.memory + send.moved, bytes};
  if (fills_.empty() || !send.mailbox->IsHandled(fills_.front())) return {};
  return {fills_.front().data, bytes};
}

bool Route::Deliver(const Match& match, std::span<const std::byte> chunk) {
  const queue::Message& send = *match.send;
  if (match.receive == nullptr) {
    if (send.moved >= send.reported + (kNetworkWindow * deps_.staging.message_slot_bytes()))
      return false;
    SendPacket(*deps_.link, remote_node_, {Packet::Type::kData, sender_, send.number},
               {reinterpret_cast<const char*>(chunk.data()), chunk.size()});
    return true;
  }
  const queue::Message& receive = *match.receive;
  if (receive.memory != nullptr) {
    // A rank that sends to itself may name one buffer twice.
    std::memmove(receive.memory + send.moved, chunk.data(), chunk.size());
    return true;
  }
  while (!drains_.empty() && receive.mailbox->IsHandled(drains_.front())) drains_.pop_front();
  if (drains_.size() == kSlotWindow) return false;
  const auto slot = receive.mailbox->Drain(receive, send.moved, chunk, /*needed=*/drains_.empty());
  if (slot) drains_.push_back(*slot);
  return slot.has_value();
}

void Route::Confirm(const queue::Message& send) const {
  SendPacket(*deps_.link, remote_node_,
             {Packet::Type::kConfirm, sender_, send.number, static_cast<int64_t>(send.moved)});
}

bool Route::AdvanceOnGpus(const Match& match) try {
  queue::Message& send = *match.send;
  if (send.moved != 0) return false;
  if (!running_) StartOnGpus(match);
  OpStats unused;
  const engine::GroupExecutor::Progress progress = executor_->Run(plan_.steps().count(), unused);
  if (!progress.done) return progress.advanced;
  running_ = false;
  send.moved = send.envelope.bytes();
  if (remote_node_ >= 0) Confirm(send);
  return true;
} catch (const Error& error) {
  const RankSet ends = error.ranks().Listed();
  RankSet ranks;
  if (ends[0]) ranks.set(sender_);
  if (ends[1]) ranks.set(receiver_);
  throw Error(error.code(),
              fmt::format("the message from rank {} to rank {}, which are its ranks 0 and 1, has "
                          "failed: {}",
                          sender_, receiver_, error.what()),
              RankList::Of(ranks));
}

void Route::StartOnGpus(const Match& match) {
  if (!executor_) {
    executor_ =
        remote_node_ < 0 ? deps_.gpus.CreateExecutor() : deps_.link->CreateGpuExecutor(*this);
  }
  const Envelope& envelope = match.send->envelope;
  for (Request& request : requests_) {
    request.spec = {OpKind::kScatter, Reduction::kSum, envelope.type, envelope.type, envelope.type};
    request.shapes = {{.count = envelope.count, .chunk = envelope.count, .first_rank = 1}};
  }
  requests_[0].memory = {{.input = match.send->memory}};
  requests_[0].gpu = match.send->gpu;
  requests_[1].memory = {{.output = match.receive != nullptr ? match.receive->memory : nullptr}};
  requests_[1].gpu = match.receiver_gpu;
  gpus_ = {requests_[0].gpu, requests_[1].gpu};
  plan_.Reset(requests_[0].spec, requests_[0].shapes, 2, deps_.staging);
  running_ = true;
  executor_->Start({&plan_, deps_.tenant, kEnds, pointers_, nullptr, gpus_, &matches_.front().gpu});
}

void Route::Send(int /*node*/, Topic topic, uint64_t number, std::string_view bytes) {
  SendPacket(*deps_.link, remote_node_,
             {Packet::Type::kEngine, sender_, number, receiver_, static_cast<uint64_t>(topic)},
             bytes);
}

void Route::OnEngineMessage(uint64_t topic, uint64_t number, std::string_view bytes) {
  if (inbox_.size() == kMaxUnreadEngineMessages) engine::ThrowBadMessage();
  inbox_[{topic, number}] = bytes;
}

std::optional<engine::Connections::Message> Route::Take(int /*node*/, Topic topic,
                                                        uint64_t number) {
  const auto entry = inbox_.extract({static_cast<uint64_t>(topic), number});
  if (!entry) return std::nullopt;
  return Connections::Message{std::move(entry.mapped()), last_progress_};
}

}  // namespace gradbus::queue
