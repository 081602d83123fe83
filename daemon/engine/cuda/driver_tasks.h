#pragma once

#include <string>
#include <utility>

#include "daemon/engine/cuda/call_watchdog.h"
#include "daemon/loop/task_runner.h"

namespace gradbus::engine::cuda {

// Runs slow calls into CUDA and NCCL off the event loop, under the watchdog. Many such calls wait
// until a GPU is idle, which may need an abort first, so aborts have sequences of their own.
class DriverTasks {
 public:
  using FollowUp = TaskRunner::FollowUp;

  DriverTasks(TaskQueue& loop, CallWatchdog& watchdog)
      : watchdog_(watchdog), runner_(loop, "gradbusd-cuda") {}

  // A sequence is named after what its tasks do, which the log repeats if one gets stuck.
  void Post(const std::string& sequence, TaskRunner::Task task) {
    runner_.Post(sequence, [this, sequence, task = std::move(task)]() mutable {
      const CallWatchdog::Call call(watchdog_, sequence);
      return std::exchange(task, nullptr)();
    });
  }

 private:
  CallWatchdog& watchdog_;
  TaskRunner runner_;
};

}  // namespace gradbus::engine::cuda
