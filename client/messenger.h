#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <unordered_map>
#include <vector>

#include "client/allocator.h"
#include "client/connection.h"
#include "client/failure_record.h"
#include "client/gpu/gpu_messages.h"
#include "client/local_op.h"
#include "shm/mailbox.h"

namespace gradbus::client {

// Posts one rank's sends and receives, and tracks them until they are done: the client's end of a
// mailbox. Any thread may call it, but only one at a time may call Post().
//
// A thread that waits for a message makes the copies that the daemon asks for, for all messages.
// While none waits, the messenger's own thread does. That thread also releases waiting streams
// after a failure, and so never calls CUDA.
class Messenger {
 public:
  // The messenger borrows these.
  struct Dependencies {
    Connection& connection;
    Allocator& allocator;
    DeviceContexts& devices;
    const shm::Channel& channel;
  };

  // Opens the mailbox of the channel with that number. The daemon must answer within `timeout`.
  Messenger(const Dependencies& dependencies, uint64_t channel, Milliseconds timeout);
  // Stops the thread, and signals the eventfds that are still pending.
  ~Messenger();

  // Returns the message's number. `gpu` is where its memory lies.
  uint64_t Post(const LocalOp& op, int gpu);
  uint64_t last_posted() const { return posted_; }

  // These throw if the message has failed. The first two start its deadline, with `group_timeout`
  // unless it has its own, if they wait at all.
  bool Wait(uint64_t number, Milliseconds timeout, Milliseconds group_timeout);
  void StreamWait(uint64_t number, void* stream, Milliseconds group_timeout);
  bool IsMatched(uint64_t number);
  UniqueFd OpenDescriptor(uint64_t number);
  // Returns the sender of a finished receive from any rank, or else kAnySource.
  int SourceOf(uint64_t number) const;

  struct Unfinished {
    uint64_t number = 0;
    Envelope envelope;
    bool holds_stream = false;  // Its failure would end the process.
  };
  // Returns the messages that the daemon has not completed. It copies nothing.
  std::vector<Unfinished> ListUnfinished() const;
  // Returns every message for which Wait() has something left to do.
  std::vector<uint64_t> ListUnsettled() const;
  // Returns the buffers that a frozen daemon may have begun to write. Revoke the channel first.
  std::set<uint64_t> MatchedBuffers(bool on_gpu) const;
  bool waits_for_daemon() const;

  bool failed() const { return header().failed.load() != 0 || failed_locally_; }
  // Returns why the messages have failed. Call it only if they have.
  Error Cause() const;
  // Fails the messages for a cause that the daemon cannot report.
  void FailLocally(const Error& error);
  // Returns the record once the messages have failed and no stream has anything left to copy.
  std::optional<MessageFailures> FinalRecord();
  // Stops for good, after a failure. It waits up to `timeout` for copies that streams were told to
  // make, and the messenger then touches the caller's memory no more.
  void Stop(Milliseconds timeout);

 private:
  struct Open {
    uint32_t index = 0;
    Envelope envelope;
    std::byte* data = nullptr;
    shm::BufferRef ref;
    std::shared_ptr<const HostBuffer> allocation;  // Set if it is staged, and may be freed.
    uint64_t timeout_ms = 0;
    bool on_gpu = false;
    bool awaited = false;
    bool holds_stream = false;
    std::vector<UniqueFd> watchers;
  };

  shm::MailboxHeader& header() const { return mailbox_->header(); }
  bool IsCompleted(uint64_t number, const Open& open) const {
    return (mailbox_->words(open.index).done.load(std::memory_order_acquire) & ~shm::kGateOpen) ==
           number;
  }
  uint32_t NextIndex() const;
  void LocateOnHost(Open& open);
  // The caller of these two holds the mutex.
  void PushPost(uint32_t post);
  void StartDeadline(Open& open, Milliseconds group_timeout);

  // Handles the events so far, unless another thread does and the caller may not `block`.
  void HandleEvents(bool block);
  void Handle(const shm::MessageEvent& event);
  void Close(uint64_t number, int source);
  // Returns whether the daemon's part of the message is done, and throws if it never will be.
  bool Poll(uint64_t number, bool block);
  bool WaitForDaemon(uint64_t number, Time deadline, Milliseconds group_timeout);
  void RecordFailure();
  // Releases every waiting stream and eventfd, or ends the process; see StreamGate.
  void ReleaseWaiters();
  void RunThread(const std::stop_token& stop);

  const Dependencies deps_;
  // The mailbox is shared, because streams may use it after the messenger has gone.
  std::shared_ptr<const shm::Mailbox> mailbox_;
  std::unique_ptr<GpuMessages> gpu_owner_;  // Created by the first message on a GPU.
  std::atomic<GpuMessages*> gpu_ = nullptr;
  std::atomic<uint64_t> posted_ = 0;

  // Held to handle events, which come in order. It is taken before `mutex_`.
  std::mutex events_mutex_;
  uint64_t handled_ = 0;
  bool stopped_ = false;

  mutable std::mutex mutex_;       // It is never held during a copy or a call of CUDA.
  std::map<uint64_t, Open> open_;  // By number.
  std::vector<uint64_t> numbers_;  // By index.
  std::vector<uint32_t> free_indices_;
  std::vector<uint32_t> free_eager_slots_;
  uint64_t posts_ = 0;
  std::map<uint64_t, int> sources_;  // Of the latest receives from any rank.
  bool released_ = false;
  std::optional<Error> local_failure_;
  std::atomic<bool> failed_locally_ = false;  // Publishes local_failure_.

  std::once_flag failure_recorded_;
  std::optional<MessageFailures> failures_;
  std::jthread thread_;
};

}  // namespace gradbus::client
