#include "daemon/loop/poller.h"

#include <sys/epoll.h>

#include <array>
#include <cerrno>
#include <utility>

namespace gradbus {

Poller::Watch::Watch(Poller& poller, int fd, bool edge_triggered, std::function<void()> on_readable)
    : poller_(poller),
      fd_(fd),
      id_(++poller.last_id_),
      events_(EPOLLIN | EPOLLRDHUP | (edge_triggered ? EPOLLET : 0U)),
      on_readable_(std::move(on_readable)) {
  epoll_event event = {.events = events_, .data = {.u64 = id_}};
  if (epoll_ctl(poller_.epoll_.get(), EPOLL_CTL_ADD, fd_, &event) != 0) {
    ThrowSystemError(errno, "watch a descriptor");
  }
  poller_.watches_[id_] = this;
}

Poller::Watch::~Watch() {
  epoll_ctl(poller_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr);
  poller_.watches_.erase(id_);
}

void Poller::Watch::AwaitWritable(bool await) {
  if (await == ((events_ & EPOLLOUT) != 0)) return;
  events_ ^= EPOLLOUT;
  epoll_event event = {.events = events_, .data = {.u64 = id_}};
  epoll_ctl(poller_.epoll_.get(), EPOLL_CTL_MOD, fd_, &event);
}

Poller::Poller(int batch)
    : batch_(batch),
      epoll_(UniqueFd::Checked(epoll_create1(EPOLL_CLOEXEC), "create an epoll set")) {}

bool Poller::Poll(Time deadline) {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_.get(), events.data(), batch_, PollTimeout(deadline));
  for (int i = 0; i < count; ++i) {
    const uint64_t id = events[i].data.u64;
    const auto found = watches_.find(id);
    if (found == watches_.end()) continue;
    // A copy, since the callback may destroy its own watch.
    const std::function<void()> on_readable = found->second->on_readable_;
    hung_up_ = (events[i].events & EPOLLRDHUP) != 0;
    on_readable();
  }
  return count > 0;
}

}  // namespace gradbus
