#include "daemon/session/unmapper.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>

namespace gradbus::session {
namespace {

// What waits here counts against no quota any more, so there must not be much of it.
constexpr size_t kMaxWaiting = 1024;
// The kernel keeps other threads from mapping anything while it drops pages.
constexpr size_t kPieceBytes = size_t{4} << 20;

}  // namespace

Unmapper::~Unmapper() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Unmapper::Drop(shm::Segment segment) {
  const std::scoped_lock lock(mutex_);
  if (segments_.size() == kMaxWaiting) return;
  segments_.push_back(std::move(segment));
  changed_.notify_one();
}

void Unmapper::RunThread() {
  pthread_setname_np(pthread_self(), "gradbusd-unmap");
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !segments_.empty(); });
    if (stopping_) return;
    const shm::Segment segment = std::move(segments_.front());
    segments_.pop_front();
    lock.unlock();
    for (size_t offset = 0; offset < segment.size(); offset += kPieceBytes) {
      madvise(segment.data() + offset, std::min(kPieceBytes, segment.size() - offset),
              MADV_DONTNEED);
    }
  }
}

}  // namespace gradbus::session
