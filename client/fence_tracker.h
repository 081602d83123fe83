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

// The fences of one group. An operation is done once the daemon has completed it and the stager, or
// the stream that staged it, has copied its results out. Any thread may call this.
//
// Its own thread does what must happen while the trainer is elsewhere: staging large operations,
// signalling descriptors, and acting on a failure that streams wait for. So it never calls CUDA,
// which may block until those streams move. A small staged operation is left to the callers, since
// waking the thread would cost more than the copy.
class FenceTracker {
 public:
  // Borrows `channel` and `stager`, which must outlive it.
  FenceTracker(const shm::Channel& channel, Stager& stager, int world_size);
  // Signals the descriptors that are still pending.
  ~FenceTracker();

  // The last operation that is done.
  uint64_t Finished() const;
  bool failed() const;
  // Whether a completed operation waits for its stream, which will wake nobody.
  bool CopyingBack() const;
  // Whether a stream may still copy staged results, if only those of a failed operation.
  bool CopiesOutstanding() const;

  // For an operation that is staged on a GPU: call the first before it is published, and the second
  // before a stream is told to copy its results back.
  void ExpectCopyBack(uint64_t sequence);
  void NoteQueuedCopyBack(uint64_t sequence) { last_queued_copy_back_ = sequence; }
  // Waits for the copies back that streams have been told to make.
  void AwaitQueuedCopies(Milliseconds timeout) const;
  StreamGate& gate() { return gate_; }

  // These return whether the operation is done, and throw if it never will be. By then this
  // process touches the operation's memory no more.
  bool Poll(uint64_t sequence);
  bool Wait(uint64_t sequence, Milliseconds timeout);

  // Why it has failed, if so. From then on the next two give their final answers.
  std::optional<Error> Failure();
  uint64_t LastSuccess() const;
  bool Started(uint64_t sequence) const { return sequence <= last_started_; }
  // Forbids the daemon to start another operation, and returns the last one that it may have.
  uint64_t Revoke();

  // Has the thread see everything up to `sequence` through.
  void Delegate(uint64_t sequence);
  UniqueFd OpenDescriptor(uint64_t sequence);

  // For failures that the daemon cannot report.
  void FailLocally(Error error);
  void FailStagingStream(Error error);

  // Ends every present and future wait of a stream, or else the process. It must have failed.
  void OpenGate();

 private:
  struct Watcher {
    uint64_t sequence = 0;
    UniqueFd event;
  };

  // The last operation that will be done without the daemon and the stager.
  uint64_t CompletedOnHost() const;
  // The oldest staged operation, if `sequence` waits for it and the thread will not copy it.
  std::optional<uint64_t> StagedByCaller(uint64_t sequence) const;
  Error Cause() const;
  void FreezeOutcome();
  void AwaitDelegation(uint64_t finished, const std::stop_token& stop);
  void RunThread(const std::stop_token& stop);
  void SignalWatchers(uint64_t through);

  shm::ChannelHeader& header_;
  Stager& stager_;
  const int world_size_;

  StreamGate gate_;

  // The operations staged on a GPU that were not yet copied back when last looked at.
  mutable std::mutex copy_backs_mutex_;
  std::deque<uint64_t> copy_backs_;
  std::atomic<uint64_t> last_copy_back_ = 0;
  std::atomic<uint64_t> last_queued_copy_back_ = 0;

  std::once_flag local_failure_set_;
  std::optional<Error> local_failure_;
  std::atomic<bool> failed_locally_ = false;  // Publishes local_failure_.
  std::atomic<bool> stream_failed_ = false;

  // Fixed when a failure is first seen, so that no fence changes its answer afterwards.
  std::once_flag outcome_frozen_;
  uint64_t last_success_ = 0;
  uint64_t last_started_ = 0;
  std::optional<Error> failure_;

  std::mutex mutex_;
  std::atomic<uint64_t> delegated_ = 0;  // Changing this takes the mutex.
  std::vector<Watcher> watchers_;
  std::jthread thread_;
};

}  // namespace gradbus::client
