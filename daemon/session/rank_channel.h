#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "daemon/queue/rank_endpoint.h"
#include "daemon/session/buffers.h"
#include "daemon/session/quotas.h"
#include "daemon/session/rank_mailbox.h"
#include "shm/channel.h"
#include "shm/process_report.h"

namespace gradbus::session {

// The daemon's end of a channel. It turns untrusted descriptors into checked requests.
//
// Borrows `buffers` and `tracker`, which must outlive it. Only the event loop calls it.
class RankChannel final : public RankEndpoint {
 public:
  RankChannel(int file, const shm::ChannelGeometry& geometry, const Buffers& buffers,
              QuotaTracker& tracker, uint32_t user);

  void Admit(const RankAssignment& assignment, const Lineage& lineage) override;
  void Evict(uint32_t generation) override { channel_.header().evicted_by = generation; }
  void SetStandbys(std::span<const NetAddress> standbys) override;
  std::string Location() const override;
  const Request* Next() override;
  void ExpectLast() override;
  bool StreamArrived(size_t ahead) const override;
  bool Awaits(size_t ahead) const override;
  bool Begin(size_t ahead) override;
  uint64_t StagedSteps() const override;
  void FinishSteps(uint64_t steps) override;
  void Complete(const OpResult& result) override;
  void Fail(const Error& error) override;
  void Close(const Error& error) override { End(error, shm::kClosing); }
  void ShareExchange(const std::shared_ptr<ExchangeFile>& exchange) override {
    has_groups_exchange_ = !exchange_taken_;
    if (!exchange_taken_) exchange_ = exchange;
  }
  void AllowExchange() override { channel_.header().on_one_node = has_groups_exchange_ ? 1 : 0; }
  void DecideExchange(bool exchanges) override;
  void WakeIfUnattended() override;
  ExchangeReport ReadExchange() const override;
  MessageEndpoint* mailbox() override { return mailbox_ ? &*mailbox_ : nullptr; }
  void SetAsleep(bool asleep) override;
  int cpu() const override { return channel_.header().cpu.load(std::memory_order_relaxed); }
  uint64_t Backlog() const override;

  // Returns the exchange for the reply to the join, or null if the group has none.
  std::shared_ptr<ExchangeFile> TakeExchange(int world_size);
  void OpenMailbox(int file);
  // The session is about to drop this buffer. Keeps it for the operations on the ring that name it.
  void KeepIfInUse(uint64_t buffer);

  std::span<std::byte> staging() const {
    const StagingGeometry& geometry = channel_.geometry().staging;
    return {channel_.staging(), size_t{geometry.slots} * geometry.slot_bytes};
  }
  bool dead() const;
  // Whether its rank has a join or an operation that the queue has seen and not finished.
  bool waiting() const {
    return (!failed_ && (completed_ == 0 || unfinished_ != 0)) ||
           (mailbox_ && mailbox_->has_open_messages());
  }
  // Adds its state to the report of its process.
  void AddTo(shm::ProcessReport& report) const;
  // Whether its group has failed to form in time.
  bool join_timed_out() const {
    return completed_ == 0 && failure_ && failure_->code() == ErrorCode::kDeadlineExceeded;
  }
  void MarkRejoining() { rejoining_ = true; }
  bool revoked() const { return channel_.header().revoked.load() != 0; }
  // Whether a ring of the session's doorbell may have been for this channel, which is asleep.
  bool WantsWaking() const;
  // Answers a ring of the doorbell, which a waiting client rings several times a second.
  void Heartbeat(Time now);
  Clock::duration TakeStoppedTime(Time since, Time now) override;

 private:
  void End(const Error& error, uint32_t how);
  // A buffer that descriptors on the ring name.
  struct BufferUse {
    uint64_t until = 0;                   // The ring position after the last of them.
    std::shared_ptr<const Mapping> kept;  // It is set once the client has released the buffer.
  };

  // An operation that has been read from the ring.
  struct Submission {
    Request request;
    uint64_t position = 0;   // That of its descriptor.
    uint32_t capacity = 0;   // The most tensors that `request` has had room for.
    bool gpu_known = false;  // Whether request.gpu has been set.
    std::vector<std::shared_ptr<const Mapping>> pinned;  // The buffers that `request` points into.
  };

  // One side of one tensor.
  struct Side {
    shm::BufferRef ref;
    uint64_t elements = 0;
    DataType type = DataType::kFloat32;
    const char* role = "";
    uint32_t tensor = 0;
  };

  std::byte* Resolve(const Side& side, Submission& submission);
  const std::shared_ptr<const Mapping>& FindBuffer(const Side& side) const;
  static void CheckDevice(const Side& side, int gpu, Submission& submission);
  void ScanRing();

  const QuotaTracker::Charge group_charge_;
  const QuotaTracker::Charge bytes_charge_;
  QuotaTracker::Charge tensors_charge_;  // The capacities of all submissions.
  const shm::Channel channel_;
  const Buffers& buffers_;
  QuotaTracker& tracker_;
  const uint32_t user_;
  RankAssignment assignment_;
  std::shared_ptr<ExchangeFile> exchange_;
  std::optional<RankMailbox> mailbox_;
  std::optional<Error> failure_;  // Set by Fail(), for a mailbox that is opened later.

  uint64_t position_ = 0;  // The ring position of the next descriptor to read.
  uint64_t completed_ = 0;
  uint64_t steps_before_ = 0;  // Staged steps of earlier operations.
  uint64_t steps_finished_ = 0;
  uint64_t heartbeat_ = 0;
  Time last_ring_;
  std::pair<Time, Time> last_silence_;  // The latest long time between two rings.
  Time counted_until_;                  // TakeStoppedTime() has returned the silence before this.
  bool exchanging_ = false;
  bool exchange_taken_ = false;
  // It is false if the join has moved to another group after the rank got its exchange, or none.
  bool has_groups_exchange_ = false;
  bool failed_ = false;
  bool asleep_ = false;
  bool rejoining_ = false;

  // The unfinished ones come first, in order. The others keep their storage for later.
  std::vector<std::unique_ptr<Submission>> submissions_;
  size_t unfinished_ = 0;
  std::vector<shm::TensorDescriptor> descriptors_;

  // Each slot is scanned once, however many buffers the client releases.
  uint64_t scanned_ = 0;
  std::unordered_map<uint64_t, BufferUse> buffer_uses_;
  uint64_t next_expiry_ = UINT64_MAX;  // The least `until` of those that are kept.
};

}  // namespace gradbus::session
