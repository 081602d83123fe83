#include "daemon/session/rank_mailbox.h"

#include <algorithm>
#include <cstring>

namespace gradbus::session {
namespace {

[[noreturn]] void ThrowCorruptMailbox() {
  Throw(ErrorCode::kInvalidArgument,
        "its mailbox holds no valid message; look for a stray write in that process");
}

// Half of the slots are kept for messages that have none, so that a stopped peer holds up no other.
std::optional<uint8_t> TakeSlot(std::vector<uint8_t>& free, uint32_t all, bool needed) {
  if (free.size() <= (needed ? 0 : all / 2)) return std::nullopt;
  const uint8_t slot = free.back();
  free.pop_back();
  return slot;
}

}  // namespace

RankMailbox::RankMailbox(int file, const shm::Channel& channel, const Buffers& buffers,
                         QuotaTracker& tracker, uint32_t user)
    : count_charge_(tracker, user, Resource::kBuffers, 1),
      bytes_charge_(tracker, user, Resource::kMappedBytes,
                    shm::Mailbox::Bytes(channel.geometry().staging)),
      messages_charge_(tracker, user, Resource::kQueuedTensors, 0),
      channel_(channel),
      mailbox_(file, channel.geometry().staging),
      buffers_(buffers) {
  for (uint32_t slot = 0; slot < shm::kFirstEagerSlot; ++slot)
    (slot < shm::kFillSlots ? fill_slots_ : drain_slots_).push_back(slot);
}

std::optional<MessageEndpoint::Post> RankMailbox::NextPost() {
  if (unread_.empty()) ReadPosts();
  if (unread_.empty()) {
    if (refusal_) throw Error(*refusal_);
    return std::nullopt;
  }
  const Post post = unread_.front();
  unread_.pop_front();
  return post;
}

void RankMailbox::ReadPosts() try {
  if (failed_ || refusal_) return;
  const uint64_t published = mailbox_.header().posts.load();
  if (published - posts_ > shm::Mailbox::kPosts - unread_.size()) ThrowCorruptMailbox();
  while (posts_ != published) ReadPost(mailbox_.post(posts_++).load(std::memory_order_relaxed));
} catch (const Error& error) {
  refusal_ = error;
}

void RankMailbox::ReadPost(uint32_t post) {
  const uint32_t index = post & ~shm::kAwaitPost;
  if (index >= kMaxOpenMessages) ThrowCorruptMailbox();
  const auto earlier = open_.find(index);
  // The index of a message that is done may have been given to the next one already.
  if (post != index && earlier == open_.end()) return;
  shm::MessageDescriptor descriptor = mailbox_.descriptor(index);
  // Forbids the compiler to drop the copy and read the descriptor again after the checks.
  asm volatile("" : "+m"(descriptor));
  if (post != index) {
    unread_.push_back({{earlier->second.number, index, {}}, BoundedTimeout(descriptor.timeout_ms)});
    return;
  }
  if (earlier != open_.end()) ThrowCorruptMailbox();
  CheckEnvelope(descriptor.envelope, kMaxWorldSize);
  if (open_.size() == messages_charge_.amount()) messages_charge_.Add(1);
  PostedMessage message = {++messages_, index, descriptor.envelope};
  OpenMessage open = {message.number, nullptr};
  Resolve(descriptor.memory, message, open);
  open_.emplace(index, std::move(open));
  unread_.push_back({message, std::nullopt});
}

void RankMailbox::Resolve(shm::BufferRef ref, PostedMessage& message, OpenMessage& open) const {
  const uint64_t bytes = message.envelope.bytes();
  if (bytes == 0 || ref.buffer == shm::kStagedBuffer) return;
  if (ref.buffer == shm::kEagerBuffer) {
    if (ref.offset - shm::kFirstEagerSlot >= shm::kEagerSlots || bytes > mailbox_.slot_bytes())
      ThrowCorruptMailbox();
    message.memory = mailbox_.slot(ref.offset);
    message.eager = true;
    return;
  }
  const auto buffer = buffers_.find(ref.buffer);
  if (buffer == buffers_.end() && ref.buffer != shm::kOverrunBuffer) {
    Throw(ErrorCode::kOutOfRange, "its {} is in no buffer of that rank's; submit before freeing",
          message.envelope.kind);
  }
  const uint64_t room = buffer == buffers_.end()
                            ? ref.offset
                            : buffer->second->size - std::min(ref.offset, buffer->second->size);
  if (buffer == buffers_.end() || bytes > room) {
    Throw(ErrorCode::kOutOfRange,
          "its {} is out of range: it needs {} bytes, but its allocation ends after {}; pass a "
          "count that fits",
          message.envelope.kind, bytes, room);
  }
  open.buffer = buffer->second;
  message.memory = open.buffer->data + ref.offset;
  message.gpu = open.buffer->gpu;
  if (message.gpu != kHost && ref.offset % SizeOf(message.envelope.type) != 0) {
    Throw(ErrorCode::kInvalidArgument, "its {} is not aligned to its elements; align it",
          message.envelope.kind);
  }
}

bool RankMailbox::StreamArrived(const PostedMessage& message) const {
  return mailbox_.words(message.index).ready.load(std::memory_order_acquire) == message.number;
}

bool RankMailbox::NoteMatched(const PostedMessage& message) {
  mailbox_.words(message.index).matched.store(message.number);
  return channel_.header().revoked.load() == 0;
}

std::optional<MessageEndpoint::Slot> RankMailbox::Fill(const PostedMessage& message,
                                                       uint64_t offset, bool needed) {
  const std::optional<uint8_t> slot = TakeSlot(fill_slots_, shm::kFillSlots, needed);
  if (!slot) return std::nullopt;
  return Slot{mailbox_.slot(*slot),
              Publish({shm::MessageEvent::Type::kFill, *slot, 0, message.index, offset}, true)};
}

void RankMailbox::Return(const Slot& filled) {
  fill_slots_.push_back((filled.data - mailbox_.slot(0)) / mailbox_.slot_bytes());
}

std::optional<MessageEndpoint::Slot> RankMailbox::Drain(const PostedMessage& message,
                                                        uint64_t offset,
                                                        std::span<const std::byte> data,
                                                        bool needed) {
  for (; !draining_.empty() && draining_.front().first <= handled(); draining_.pop_front())
    drain_slots_.push_back(draining_.front().second);
  const std::optional<uint8_t> slot = TakeSlot(drain_slots_, shm::kDrainSlots, needed);
  if (!slot) return std::nullopt;
  std::memcpy(mailbox_.slot(*slot), data.data(), data.size());
  // A small message can lie in its slot until somebody asks for it.
  const bool urgent =
      data.size() != message.envelope.bytes() || drain_slots_.size() <= shm::kDrainSlots / 2;
  const uint64_t event =
      Publish({shm::MessageEvent::Type::kDrain, *slot, 0, message.index, offset}, urgent);
  draining_.emplace_back(event, *slot);
  return Slot{mailbox_.slot(*slot), event};
}

void RankMailbox::Complete(const PostedMessage& message, int source) {
  open_.erase(message.index);
  mailbox_.words(message.index).done.store(message.number, std::memory_order_release);
  Publish({shm::MessageEvent::Type::kDone, 0, static_cast<uint16_t>(source), message.index, 0},
          false);
}

uint64_t RankMailbox::Publish(const shm::MessageEvent& event, bool urgent) {
  shm::MailboxHeader& header = mailbox_.header();
  mailbox_.event(events_) = event;
  header.events.store(++events_);
  header.waiter_signal.Notify();
  if ((urgent || header.watched.load() != 0) && header.waiters.load() == 0)
    header.thread_signal.Notify();
  return events_;
}

void RankMailbox::Fail(const Error& error) {
  if (std::exchange(failed_, true)) return;
  shm::MailboxHeader& header = mailbox_.header();
  header.failure = shm::WireError::Of(error);
  header.failed.store(1);
  header.waiter_signal.Notify();
  header.thread_signal.Notify();
  unread_.clear();
  open_.clear();
}

}  // namespace gradbus::session
