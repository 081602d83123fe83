#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "shm/segment.h"

namespace gradbus::session {

// Unmaps segments on a thread of its own. Whoever unmaps one last also frees its pages, which for a
// large one would hold up every job for tens of milliseconds. Only the event loop calls it.
class Unmapper {
 public:
  Unmapper() : thread_(&Unmapper::RunThread, this) {}
  ~Unmapper();

  void Drop(shm::Segment segment);

 private:
  void RunThread();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<shm::Segment> segments_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace gradbus::session
