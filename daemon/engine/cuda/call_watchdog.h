#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "daemon/engine/cuda/options.h"

namespace gradbus::engine::cuda {

// Notices calls into CUDA and NCCL that do not return, on whichever thread.
//
// After the GPU timeout it reports the daemon as unhealthy. The call may still be waiting for a
// collective that is being aborted just then, so it gets as long again. After that the process
// exits with code 1, which is the only way to end a call. Any thread may call it.
class CallWatchdog {
 public:
  // Watches the calls in its scope.
  class Call {
   public:
    // Borrows `action`, which says what the thread is doing.
    Call(CallWatchdog& watchdog, std::string_view action);
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call();

   private:
    friend class CallWatchdog;

    CallWatchdog& watchdog_;
    const std::string_view action_;
    int checks_ = 0;  // Counting these rather than time keeps a pause of the process blameless.
  };

  // Borrows `options`.
  explicit CallWatchdog(const Options& options)
      : options_(options), thread_(&CallWatchdog::RunThread, this) {}
  ~CallWatchdog();

  // Describes the call that has outlasted the timeout, or is empty.
  std::string Overdue() const;
  // The watchdog's thread calls `report` with whether no call is overdue, whenever that changes.
  void ReportTo(std::function<void(bool)> report);

 private:
  void RunThread();
  void Check();

  const Options& options_;
  mutable std::mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::vector<Call*> calls_;  // The oldest is first.
  std::string overdue_;
  std::function<void(bool)> report_;
  std::thread thread_;
};

}  // namespace gradbus::engine::cuda
