#include "daemon/cluster/dialer.h"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "daemon/cluster/door.h"

namespace gradbus::cluster {
namespace {

constexpr Milliseconds kShortestPause{1};
constexpr Milliseconds kLongestPause{100};
// The kernel's own retries come ever more rarely, and would be slow to notice a mended link.
constexpr Milliseconds kAttemptTime{1000};

}  // namespace

bool Dialer::Knock(Time now) try {
  if (now < next_) return false;
  if (!attempt_) {
    attempt_ = TcpSocket(address_);
    attempted_ = now;
    const sockaddr_storage storage = address_.ToSocket();
    if (connect(attempt_.get(), reinterpret_cast<const sockaddr*>(&storage), sizeof(storage)) !=
            0 &&
        errno != EINPROGRESS) {
      Fail(DescribeErrno(errno), now);
      return false;
    }
  }
  pollfd writable = {.fd = attempt_.get(), .events = POLLOUT, .revents = 0};
  int error = ETIMEDOUT;
  socklen_t size = sizeof(error);
  if (poll(&writable, 1, 0) > 0) {
    getsockopt(attempt_.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  } else if (now - attempted_ < kAttemptTime) {
    next_ = now + std::clamp<Clock::duration>(now - attempted_, kShortestPause, kLongestPause);
    return false;
  }
  attempt_.Reset();
  if (error != 0) Fail(DescribeErrno(error), now);
  return error == 0;
} catch (const Error& error) {
  Fail(error.message(), now);
  return false;
}

void Dialer::Fail(std::string obstacle, Time now) {
  obstacle_ = std::move(obstacle);
  attempt_.Reset();
  pause_ = std::clamp<Clock::duration>(pause_ + (pause_ / 4), kShortestPause, kLongestPause);
  next_ = now + pause_;
}

}  // namespace gradbus::cluster
