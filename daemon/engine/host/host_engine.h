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

// Runs operations on host memory. Threads claim one task at a time, from the lane whose turn it is,
// so a thread that loses its core holds back one task, and a large operation cannot starve a small
// one. A task is a step or, in a large group, a part of one.
//
// The daemon's event loop counts as one of the threads: it calls Help() between its polls. Small
// operations thus wake nobody, and no core is left spinning while others work.
class HostEngine final : public plan::Executor {
 public:
  // Starts `threads` - 1 helpers. A helper that finishes a slice calls `on_slice_done`.
  HostEngine(int threads, std::function<void()> on_slice_done);
  ~HostEngine() override;

  std::unique_ptr<plan::Lane> OpenLane(const plan::Tenant& tenant, int world_size) override;

  // Runs one task on the calling thread, and returns whether there was one.
  bool Help();

 private:
  class HostLane;

  void NoteWorkOf(uint64_t job);
  // Whether the event loop may run the lane's only task without queueing it.
  bool TakeTurnAtOnce(HostLane& lane);
  void Enqueue(HostLane& lane, uint64_t tasks);
  void KeepHelpersOffThisCore();
  // Returns how many of the lane's tasks no thread had claimed.
  uint64_t Withdraw(HostLane& lane);
  // Needs the mutex, and a runnable lane.
  HostLane& NextLane() const;
  bool RunOneTask(bool notify);
  void RunHelper();

  const std::function<void()> on_slice_done_;

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::vector<HostLane*> runnable_;  // Lanes with unclaimed tasks.
  plan::FairShare shares_;
  bool stopping_ = false;
  std::atomic<bool> has_work_ = false;  // Mirrors runnable_, so that polling takes no lock.
  std::atomic<Time> contested_until_ = Time();

  uint64_t last_job_ = 0;
  std::vector<std::thread> helpers_;
  int loop_cpu_ = -1;         // Where the event loop last started a slice.
  bool ran_at_once_ = false;  // Since the last Help().
};

}  // namespace gradbus::engine
