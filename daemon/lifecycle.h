#pragma once

#include <functional>
#include <future>
#include <optional>
#include <string_view>

#include "base/clock.h"
#include "daemon/gate.h"
#include "daemon/poller.h"
#include "daemon/systemd.h"

namespace gradbus {

// Serving, draining and stopping, as signals and administrators ask for them, and as the service
// manager hears of them. Only the event loop calls it.
class Lifecycle {
 public:
  struct Hooks {
    std::function<void(bool)> on_serving;
    std::function<void()> reload;  // Runs on another thread.
  };

  // Borrows all but `hooks`. `signals` is a signalfd.
  Lifecycle(Poller& poller, Gate& gate, const Notifier& notifier, int signals, Hooks hooks);

  void set_drain_timeout(Milliseconds timeout) { drain_timeout_ = timeout; }
  // When to exit even if jobs remain, or kNever if nobody has asked for an exit.
  Time stop_time() const { return stop_time_; }
  // `cause` is for the log.
  void SetDraining(bool draining, std::string_view cause);
  // Returns once no thread is in the hooks.
  void AwaitReload() { reloading_ = {}; }

 private:
  void OnSignal(int signals);
  void StartWatchdog(Poller& poller, std::chrono::microseconds timeout);

  Gate& gate_;
  const Notifier& notifier_;
  const Hooks hooks_;
  Milliseconds drain_timeout_{};
  Time stop_time_ = kNever;
  std::future<void> reloading_;
  const Poller::Watch signal_watch_;
  UniqueFd timer_;
  std::optional<Poller::Watch> timer_watch_;
};

}  // namespace gradbus
