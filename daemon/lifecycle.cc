#include "daemon/lifecycle.h"

#include <sys/signalfd.h>
#include <sys/timerfd.h>

#include <csignal>
#include <utility>

#include "daemon/os/log.h"

namespace gradbus {
namespace {

// How long the service manager is asked to wait for the exit, after the jobs have gone.
constexpr std::chrono::seconds kTimeToExit{10};

}  // namespace

Lifecycle::Lifecycle(Poller& poller, TaskQueue& loop, const Notifier& notifier, int signals,
                     Hooks hooks)
    : notifier_(notifier),
      hooks_(std::move(hooks)),
      reloader_(std::make_unique<TaskRunner>(loop, "gradbusd-reload")),
      signal_watch_(poller, signals, false, [this, signals] { OnSignal(signals); }) {
  if (const auto timeout = notifier.watchdog()) StartWatchdog(poller, *timeout);
}

// The event loop itself answers, so the manager notices if that is stuck.
void Lifecycle::StartWatchdog(Poller& poller, std::chrono::microseconds timeout) {
  timer_ = UniqueFd::Checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK),
                             "create a timer");
  const int64_t nanoseconds = std::chrono::nanoseconds(timeout).count() / 4;
  const timespec interval = {nanoseconds / std::nano::den, nanoseconds % std::nano::den};
  const itimerspec schedule = {interval, interval};
  timerfd_settime(timer_.get(), 0, &schedule, nullptr);
  timer_watch_.emplace(poller, timer_.get(), false, [this] {
    uint64_t ticks = 0;
    if (read(timer_.get(), &ticks, sizeof(ticks)) > 0) notifier_.Send("WATCHDOG=1");
  });
}

void Lifecycle::CheckTakesJobs() const {
  if (!draining_) return;
  Throw(ErrorCode::kDaemonUnavailable,
        "gradbusd is draining, and takes no new job; use another node, or wait until it has "
        "restarted or an administrator has run gradbus drain --undo");
}

void Lifecycle::SetDraining(bool draining, std::string_view cause) {
  draining_ = draining;
  hooks_.on_serving(!draining);
  notifier_.Send(draining ? "STATUS=draining" : "STATUS=serving");
  LogInfo("{}: {}", draining ? "draining" : "taking jobs again", cause);
}

void Lifecycle::OnSignal(int signals) {
  signalfd_siginfo info{};
  if (read(signals, &info, sizeof(info)) < 0) return;
  if (info.ssi_signo == SIGHUP) {
    // The file may be slow to read.
    reloader_->Post("reload", [this] {
      hooks_.reload();
      return nullptr;
    });
    return;
  }
  const bool at_once = info.ssi_signo == SIGINT || stop_time_ != kNever;
  const Milliseconds grace = at_once ? Milliseconds() : drain_timeout_;
  stop_time_ = Clock::now() + grace;
  notifier_.Send(fmt::format("STOPPING=1\nEXTEND_TIMEOUT_USEC={}",
                             std::chrono::microseconds(grace + kTimeToExit).count()));
  SetDraining(true,
              fmt::format("got signal {}; exiting within {} s", info.ssi_signo, Seconds(grace)));
}

}  // namespace gradbus
