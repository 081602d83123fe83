#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "base/clock.h"
#include "gpu/driver.h"

namespace gradbus::engine::cuda {

// A stream of the daemon's, whose progress the event loop polls. It never waits for another stream
// or for a client. The CUDA stream lasts as long as the process, since destroying it may block.
class Stream {
 public:
  // Borrows `context`, which must outlive it.
  Stream(const gpu::Context& context, Milliseconds timeout);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  CUstream handle() const { return handle_; }
  // Whether some work has outrun the timeout, and may yet touch its memory.
  bool stalled() const { return stalled_; }

  // Returns a mark for the end of the work that is queued now. Marks count from 1. This and the
  // next throw if the GPU fails.
  uint64_t Mark();
  bool HasReached(uint64_t mark);
  // Returns once it has reached the mark, or the GPU has failed. 0 stands for all its work.
  void Drain(uint64_t mark);

 private:
  const gpu::Context& context_;
  const Milliseconds timeout_;
  CUstream handle_ = nullptr;
  std::deque<CUevent> marks_;  // Those after `reached_`.
  std::vector<CUevent> spare_;
  uint64_t reached_ = 0;
  Time deadline_;  // For the first of `marks_`.
  bool stalled_ = false;
};

}  // namespace gradbus::engine::cuda
