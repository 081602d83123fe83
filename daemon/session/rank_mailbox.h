#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "daemon/queue/message_endpoint.h"
#include "daemon/session/buffers.h"
#include "daemon/session/quotas.h"
#include "shm/mailbox.h"

namespace gradbus::session {

// The daemon's end of a mailbox. It turns untrusted posts into checked messages.
//
// Borrows `channel`, `buffers` and `tracker`, which must outlive it. Only the event loop calls it.
class RankMailbox final : public MessageEndpoint {
 public:
  RankMailbox(int file, const shm::Channel& channel, const Buffers& buffers, QuotaTracker& tracker,
              uint32_t user);

  std::optional<Post> NextPost() override;
  bool StreamArrived(const PostedMessage& message) const override;
  bool NoteMatched(const PostedMessage& message) override;
  std::optional<Slot> Fill(const PostedMessage& message, uint64_t offset, bool needed) override;
  std::optional<Slot> Drain(const PostedMessage& message, uint64_t offset,
                            std::span<const std::byte> data, bool needed) override;
  bool IsHandled(const Slot& slot) const override { return handled() >= slot.event; }
  void Return(const Slot& filled) override;
  void Complete(const PostedMessage& message, int source) override;

  // Reads the posts so far, which keeps the buffers that they name even if the client releases
  // them.
  void ReadPosts();
  // Ends every present and future wait for a message.
  void Fail(const Error& error);

  bool has_open_messages() const { return !open_.empty(); }

 private:
  struct OpenMessage {
    uint64_t number = 0;
    std::shared_ptr<const Mapping> buffer;
  };

  uint64_t handled() const { return mailbox_.header().handled.load(); }
  void ReadPost(uint32_t post);
  void Resolve(shm::BufferRef ref, PostedMessage& message, OpenMessage& open) const;
  // Returns the event's number. An urgent one wakes the client's thread if nobody waits.
  uint64_t Publish(const shm::MessageEvent& event, bool urgent);

  const QuotaTracker::Charge count_charge_;
  const QuotaTracker::Charge bytes_charge_;
  QuotaTracker::Charge messages_charge_;  // The most that have been open at once.
  const shm::Channel& channel_;
  const shm::Mailbox mailbox_;
  const Buffers& buffers_;

  uint64_t posts_ = 0;
  uint64_t messages_ = 0;
  uint64_t events_ = 0;
  std::deque<Post> unread_;
  std::optional<Error> refusal_;                    // Of the post after those.
  std::unordered_map<uint32_t, OpenMessage> open_;  // By index.
  std::vector<uint8_t> fill_slots_;                 // Those that are free; drain slots likewise.
  std::vector<uint8_t> drain_slots_;
  std::deque<std::pair<uint64_t, uint8_t>> draining_;  // Events, and their slots.
  bool failed_ = false;
};

}  // namespace gradbus::session
