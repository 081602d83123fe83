#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "daemon/loop/task_runner.h"
#include "shm/segment.h"

namespace gradbus::session {

// Unmaps shared memory off the event loop. The last process to unmap a segment also frees its
// pages, which takes tens of milliseconds for a large one. Only the event loop calls it.
class Unmapper {
 public:
  explicit Unmapper(TaskQueue& loop) : runner_(loop, "gradbusd-unmap") {}

  void Drop(shm::Segment segment) {
    if (runner_.unfinished() >= kMaxWaiting) return;
    runner_.Post("unmapping", [segment = std::move(segment)] {
      for (size_t offset = 0; offset < segment.size(); offset += kBytesPerCall) {
        madvise(segment.data() + offset, std::min(kBytesPerCall, segment.size() - offset),
                MADV_DONTNEED);
      }
      return nullptr;
    });
  }

  // Closes a memfd, which likewise frees its pages if nobody else has it.
  void Drop(UniqueFd file) {
    if (runner_.unfinished() >= kMaxWaitingFiles) return;
    runner_.Post("unmapping", [file = std::move(file)]() mutable {
      file.Reset();
      return nullptr;
    });
  }

 private:
  // Waiting segments count against no quota any more, so beyond this they are unmapped at once.
  static constexpr size_t kMaxWaiting = 1024;
  static constexpr size_t kMaxWaitingFiles = 64;
  // While the kernel drops pages, it keeps other threads from mapping anything.
  static constexpr size_t kBytesPerCall = size_t{4} << 20;

  TaskRunner runner_;
};

}  // namespace gradbus::session
