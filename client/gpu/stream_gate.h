#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "base/error.h"

namespace gradbus::client {

// Decides what a group's failure does to the streams that wait on its gate.
//
// A stream cannot be handed an error, and its next kernel would take whatever the buffers hold for
// the result. So if a stream was told to wait for an operation that fails, the gate stays shut and
// the process ends, unless the program has enabled recovery. Any thread may call it.
class StreamGate {
 public:
  // Borrows the channel's gate.
  explicit StreamGate(std::atomic<uint64_t>& gate) : gate_(gate) {}

  // Makes failures release streams rather than end the process. It holds for all later waits.
  static void EnableRecovery();
  static bool recovers();
  // Prints the cause and exits, without the exit handlers: those of CUDA would wait for the
  // streams.
  [[noreturn]] static void EndProcess(const Error& cause, bool in_graph = false);

  // Records that a stream of the trainer's is about to wait for `sequence`. Returns false if the
  // gate is open already, and so would not hold it.
  bool NoteWait(uint64_t sequence);
  // Does the same for a wait in a CUDA graph, which not even recovery may release: the program
  // cannot tell which of its replays have failed.
  bool NoteReplay(uint64_t sequence);
  // Returns the last operation whose failure would end the process, or 0.
  uint64_t last_awaited() const { return last_awaited_; }

  // Releases every stream for good, or ends the process if one waits for an operation after
  // `last_success`.
  void Open(uint64_t last_success, const Error& cause);
  bool opened() const { return opened_; }

 private:
  std::atomic<uint64_t>& gate_;
  std::mutex mutex_;  // Held to change any of these.
  std::atomic<uint64_t> last_awaited_ = 0;
  std::atomic<bool> opened_ = false;
  bool replays_ = false;
};

}  // namespace gradbus::client
