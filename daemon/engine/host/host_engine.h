#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "daemon/plan/executor.h"

namespace gradbus::engine {

// Runs operations on host memory. Threads claim one step at a time from the lanes in turn, so a
// thread that loses its core holds back one step, and a large operation cannot starve a small one.
//
// The daemon's event loop counts as one of the threads: it calls Help() between its polls. Small
// operations thus wake nobody, and no core is left spinning while others work.
class HostEngine final : public plan::Executor {
 public:
  // Starts `threads` - 1 helpers. A helper that finishes a slice calls `on_slice_done`.
  HostEngine(int threads, std::function<void()> on_slice_done);
  ~HostEngine() override;

  std::unique_ptr<plan::Lane> OpenLane(uint64_t job) override;

  // Runs one step on the calling thread, and returns whether there was one.
  bool Help();

 private:
  class HostLane;

  void Enqueue(HostLane& lane, Range steps);
  void KeepHelpersOffThisCore();
  // Returns how many of the lane's steps no thread had claimed.
  uint64_t Withdraw(HostLane& lane);
  bool RunOneStep(bool notify);
  void RunHelper();

  const std::function<void()> on_slice_done_;

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::vector<HostLane*> runnable_;  // Lanes with unclaimed steps.
  size_t turn_ = 0;
  bool stopping_ = false;
  std::atomic<bool> has_work_ = false;  // Mirrors runnable_, so that polling takes no lock.

  std::vector<std::thread> helpers_;
  int loop_cpu_ = -1;  // Where the event loop last started a slice.
};

}  // namespace gradbus::engine
