#include "daemon/cluster/connect_probe.h"

#include <algorithm>
#include <cerrno>

#include "base/error.h"

namespace gradbus::cluster {
namespace {

// The kernel's own retries come ever more rarely, and would be slow to notice a mended link.
constexpr Milliseconds kAttemptTimeout{1000};

Clock::duration BoundedPause(Clock::duration pause) {
  return std::clamp<Clock::duration>(pause, Milliseconds(1), Milliseconds(100));
}

}  // namespace

bool ConnectProbe::Poll(Time now) try {
  if (now < next_poll_) return false;
  if (!attempt_) {
    attempt_ = network_.TryConnect(address_);
    attempt_started_ = now;
  }
  const std::optional<int> error = attempt_();
  if (!error && now - attempt_started_ < kAttemptTimeout) {
    next_poll_ = now + BoundedPause(now - attempt_started_);
    return false;
  }
  attempt_ = nullptr;
  if (error != 0) Fail(DescribeErrno(error.value_or(ETIMEDOUT)), now);
  return error == 0;
} catch (const Error& error) {
  Fail(error.message(), now);
  return false;
}

void ConnectProbe::Fail(std::string error, Time now) {
  last_error_ = std::move(error);
  attempt_ = nullptr;
  backoff_ = BoundedPause(backoff_ + (backoff_ / 4));
  next_poll_ = now + backoff_;
}

}  // namespace gradbus::cluster
