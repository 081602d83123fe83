#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "base/clock.h"
#include "daemon/loop/poller.h"
#include "daemon/loop/task_runner.h"
#include "daemon/os/systemd.h"

namespace gradbus {

// Decides whether the daemon serves, drains or stops, as signals and administrators ask, and tells
// the service manager. Only the event loop calls it.
class Lifecycle {
 public:
  struct Hooks {
    std::function<void(bool)> on_serving;
    std::function<void()> reload;  // Runs on another thread.
  };

  // Borrows all but `hooks`. `signals` is a signalfd.
  Lifecycle(Poller& poller, TaskQueue& loop, const Notifier& notifier, int signals, Hooks hooks);

  void set_drain_timeout(Milliseconds timeout) { drain_timeout_ = timeout; }
  // Returns when to exit even if jobs remain, or kNever if nobody has asked for an exit.
  Time stop_time() const { return stop_time_; }
  bool draining() const { return draining_; }
  // Throws while the daemon drains.
  void CheckTakesJobs() const;
  // `cause` is for the log.
  void SetDraining(bool draining, std::string_view cause);
  // Waits until no thread is in the hooks. Nothing may be called afterwards.
  void AwaitReload() { reloader_.reset(); }

 private:
  void OnSignal(int signals);
  void StartWatchdog(Poller& poller, std::chrono::microseconds timeout);

  const Notifier& notifier_;
  const Hooks hooks_;
  Milliseconds drain_timeout_{};
  Time stop_time_ = kNever;
  bool draining_ = false;
  std::unique_ptr<TaskRunner> reloader_;
  const Poller::Watch signal_watch_;
  UniqueFd timer_;
  std::optional<Poller::Watch> timer_watch_;
};

}  // namespace gradbus
