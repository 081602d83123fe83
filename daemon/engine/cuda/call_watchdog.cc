#include "daemon/engine/cuda/call_watchdog.h"

#include <fmt/format.h>
#include <pthread.h>

#include <cstdlib>
#include <utility>

namespace gradbus::engine::cuda {
namespace {

constexpr int kChecksPerTimeout = 8;

}  // namespace

CallWatchdog::Call::Call(CallWatchdog& watchdog, std::string_view action)
    : watchdog_(watchdog), action_(action) {
  const std::scoped_lock lock(watchdog_.mutex_);
  watchdog_.calls_.push_back(this);
}

CallWatchdog::Call::~Call() {
  const std::scoped_lock lock(watchdog_.mutex_);
  std::erase(watchdog_.calls_, this);
}

CallWatchdog::~CallWatchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_one();
  thread_.join();
}

std::string CallWatchdog::Overdue() const {
  const std::scoped_lock lock(mutex_);
  return overdue_;
}

void CallWatchdog::ReportTo(std::function<void(bool)> report) {
  const std::scoped_lock lock(mutex_);
  report_ = std::move(report);
}

void CallWatchdog::RunThread() {
  pthread_setname_np(pthread_self(), "gradbusd-watch");
  const Clock::duration interval = Clock::duration(options_.timeout) / kChecksPerTimeout;
  std::unique_lock lock(mutex_);
  while (!stop_.wait_for(lock, interval, [this] { return stopping_; })) Check();
}

void CallWatchdog::Check() {
  for (Call* call : calls_) ++call->checks_;
  const int checks = calls_.empty() ? 0 : calls_[0]->checks_;
  std::string overdue;
  if (checks > kChecksPerTimeout) {
    overdue = fmt::format("a call into CUDA or NCCL has not returned for {} s, while {}",
                          Seconds(options_.timeout), calls_[0]->action_);
  }
  if (checks > 2 * kChecksPerTimeout) {
    options_.log_error(fmt::format(
        "exiting: {}, nor in as long again; look at the GPU with nvidia-smi and dmesg", overdue));
    std::_Exit(1);
  }
  if (overdue == overdue_) return;
  overdue_ = overdue;
  overdue.empty() ? options_.log("the overdue call has returned") : options_.log_error(overdue);
  if (report_) report_(overdue.empty());
}

}  // namespace gradbus::engine::cuda
