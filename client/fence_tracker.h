#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/unique_fd.h"
#include "client/gpu/stream_gate.h"
#include "client/stager.h"
#include "shm/channel.h"

namespace gradbus::client {

// Tracks the fences of one group. An operation is done once the daemon has completed it and the
// stager, or the stream that staged it, has copied its results out. Any thread may call this.
//
// Its thread works while the trainer computes: it stages large operations, signals eventfds, and
// opens the gate after a failure. So it never calls CUDA, which may block until the gate opens.
// Callers stage a small operation themselves, since waking the thread would cost more than the
// copy. One that was offered to the exchange is run by whoever waits for it, or else by the thread.
class FenceTracker {
 public:
  // Borrows `channel` and `stager`, which must outlive it.
  FenceTracker(const shm::Channel& channel, Stager& stager, int world_size);
  // Stops the thread, and signals the eventfds that are still pending.
  ~FenceTracker();

  // Returns the last operation that is done.
  uint64_t Finished() const;
  bool failed() const;
  // Returns why the group has failed. Call it only if it has.
  Error Cause() const;
  // Returns whether a stream has yet to copy back a completed operation. Waiters must poll this.
  bool CopyingBack() const;
  // Returns whether a stream may still copy staged results, even those of a failed operation.
  bool CopiesOutstanding() const;

  // These record an operation that is staged on a GPU. Call the first before it is published, and
  // the second before a stream is told to copy its results back.
  void ExpectCopyBack(uint64_t sequence);
  void NoteQueuedCopyBack(uint64_t sequence) { last_queued_copy_back_ = sequence; }
  // Waits for the copies back that streams have been told to make.
  void AwaitQueuedCopies(Milliseconds timeout) const;
  StreamGate& gate() { return gate_; }

  // These return whether the operation is done, and throw if it never will be. By then this
  // process touches the operation's memory no more.
  bool Poll(uint64_t sequence);
  bool Wait(uint64_t sequence, Milliseconds timeout);

  // Returns why the group has failed, if it has. From then on the next two answers are final.
  std::optional<Error> Failure();
  uint64_t LastSuccess() const;
  bool Started(uint64_t sequence) const { return sequence <= last_started_; }
  // Forbids the daemon to start another operation, and returns the last one that it may have.
  uint64_t Revoke();

  // Makes the thread responsible for staging and signalling every operation up to `sequence`.
  void Delegate(uint64_t sequence);
  UniqueFd OpenDescriptor(uint64_t sequence);

  // These fail the group for a cause that the daemon cannot report. The second also stops waiting
  // for the streams' copies.
  void FailLocally(Error error);
  void FailStagingStream(Error error);

  // Releases every waiting stream after a failure, or ends the process; see StreamGate.
  void OpenGate();

 private:
  struct Watcher {
    uint64_t sequence = 0;
    UniqueFd event;
  };

  // Returns the last operation that the daemon has completed and the host stager has copied out.
  uint64_t CompletedOnHost() const;
  // Returns the oldest staged operation, if `sequence` waits for it and it is not delegated.
  std::optional<uint64_t> StagedByCaller(uint64_t sequence) const;
  bool WaitUntil(uint64_t sequence, Time start, Time deadline);
  // Delegates the oldest staged operation if it has its verdict, and no waiter to act on that.
  void DelegateIfUnattended();
  // Waits until the stager may have more to do. `seen` is what its `signal` read before it stopped.
  void AwaitStager(shm::Signal& signal, uint32_t seen, Time now, Time deadline) const;
  void RecordFailure();
  void AwaitDelegation(uint64_t finished, const std::stop_token& stop);
  void RunThread(const std::stop_token& stop);
  void SignalWatchers(uint64_t through);

  shm::ChannelHeader& header_;
  Stager& stager_;
  const int world_size_;

  StreamGate gate_;

  // Guards copy_backs_, the operations staged on a GPU that may not have been copied back yet.
  mutable std::mutex copy_backs_mutex_;
  std::deque<uint64_t> copy_backs_;
  std::atomic<uint64_t> last_copy_back_ = 0;
  std::atomic<uint64_t> last_queued_copy_back_ = 0;

  std::once_flag local_failure_set_;
  std::optional<Error> local_failure_;
  std::atomic<bool> failed_locally_ = false;  // Publishes local_failure_.
  std::atomic<bool> stream_failed_ = false;

  // RecordFailure() sets these when a failure is first seen, so no fence changes its answer.
  std::once_flag failure_recorded_;
  uint64_t last_success_ = 0;
  uint64_t last_started_ = 0;
  std::optional<Error> failure_;

  std::mutex mutex_;
  std::atomic<uint64_t> delegated_ = 0;  // Changing this takes the mutex.
  std::vector<Watcher> watchers_;
  std::jthread thread_;
};

}  // namespace gradbus::client
