#include "client/connection.h"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <thread>
#include <utility>

#include "base/version.h"

namespace gradbus::client {
namespace {

constexpr const char* kExited = "has exited or was killed; start it again and rejoin";

// Returns a pidfd of this process, or none before Linux 5.3 or where seccomp forbids it.
UniqueFd OwnPidfd() {
  constexpr int kPidfdOpen = 434;  // On every architecture, but not in older headers.
  return UniqueFd(static_cast<int>(syscall(kPidfdOpen, getpid(), 0)));
}

}  // namespace

Connection::Connection(std::string path, UniqueFd socket, Milliseconds timeout,
                       Milliseconds hello_timeout)
    : path_(std::move(path)), timeout_(timeout), socket_(std::move(socket)) {
  shm::Hello hello;
  hello.version = decltype(hello.version)::Of(kVersion);
  shm::Packet reply =
      Exchange(std::as_bytes(std::span(&hello, 1)), OwnPidfd().get(), hello_timeout);
  if (reply.fd_dropped) ThrowSystemError(EMFILE, "receive the daemon's doorbell");
  if (reply.type() != shm::MessageType::kHelloReply || !reply.fd) {
    Throw(ErrorCode::kDaemonUnavailable,
          "what listens at {:?} is no gradbusd; name the path that it was given with --socket",
          path_);
  }
  daemon_ = reply.As<shm::HelloReply>();
  if (daemon_.protocol != shm::kProtocol)
    throw shm::ProtocolMismatch(kVersion, daemon_.version.str());
  doorbell_ = std::move(reply.fd);
}

shm::Packet Connection::Exchange(std::span<const std::byte> message, int fd, Milliseconds timeout) {
  const std::scoped_lock lock(exchange_mutex_);
  SendRequest(message, fd, timeout);
  std::optional<shm::Packet> packet = AwaitReply(Clock::now() + timeout);
  if (!packet) throw MarkFrozen(timeout);
  if (packet->type() == shm::MessageType::kReply) {
    const shm::WireError error = packet->As<shm::Reply>().error;
    if (error.code != ErrorCode::kOk) throw error.ToError();
  }
  return std::move(*packet);
}

// Polls a pending request. The pauses grow with the wait, so polling adds at most an eighth to it.
void Connection::AwaitResult(shm::MessageType answer) {
  constexpr Clock::duration kShortestPause = std::chrono::microseconds(20);
  constexpr Clock::duration kLongestPause = Milliseconds(20);
  for (const Time start = Clock::now(); answer == shm::MessageType::kPending;) {
    std::this_thread::sleep_for(
        std::clamp((Clock::now() - start) / 8, kShortestPause, kLongestPause));
    answer = Call(shm::Poll(), timeout_).type();
  }
}

void Connection::SendRequest(std::span<const std::byte> message, int fd, Milliseconds timeout) {
  Send(message, fd, timeout);
  ++unanswered_;
}

std::optional<shm::Packet> Connection::AwaitReply(Time deadline) {
  shm::Packet packet;
  for (; unanswered_ != 0; --unanswered_) {
    if (!Await(POLLIN, deadline)) return std::nullopt;
    if (shm::Receive(socket_.get(), packet) != shm::Transfer::kDone) throw MarkLost(kExited);
  }
  return packet;
}

// Sends one packet. A closed socket is no error yet: the daemon may have left a refusal to read.
void Connection::Send(std::span<const std::byte> message, int fd, Milliseconds timeout) {
  const Time deadline = Clock::now() + timeout;
  while (shm::SendBytes(socket_.get(), message, fd) == shm::Transfer::kWouldBlock) {
    if (!Await(POLLOUT, deadline)) throw MarkFrozen(timeout);
  }
}

bool Connection::Await(short events, Time deadline) const {  // NOLINT(google-runtime-int)
  // Counting short waits keeps a pause of this process from being blamed on the daemon.
  constexpr int kMaxPollMilliseconds = 250;
  pollfd watched = {.fd = socket_.get(), .events = events, .revents = 0};
  for (int left = PollTimeout(deadline);;) {
    const int wait = std::min(left, kMaxPollMilliseconds);
    const Time end = Clock::now() + Milliseconds(wait);
    if (poll(&watched, 1, wait) > 0) return true;
    left -= wait - PollTimeout(end);
    if (left == 0) return false;
  }
}

void Connection::Release(uint64_t buffer) {
  shm::Release release;
  release.buffer = buffer;
  Send(std::as_bytes(std::span(&release, 1)), -1, timeout_);
}

void Connection::Warn(std::string_view text) {
  shm::Warn warning;
  warning.text = decltype(warning.text)::Of(text);
  Send(std::as_bytes(std::span(&warning, 1)), -1, timeout_);
}

void Connection::RingDoorbell() const { eventfd_write(doorbell_.get(), 1); }

std::optional<Error> Connection::AwaitLoss(Milliseconds timeout) {
  if (!Await(POLLRDHUP, Clock::now() + timeout)) return std::nullopt;
  return MarkLost(kExited);
}

Error Connection::MarkFrozen(Milliseconds silence) {
  return MarkLost(fmt::format("has not answered for {} s; check whether its process is stopped",
                              Seconds(silence)),
                  /*frozen=*/true);
}

// The packet that MarkLost() has sent stays queued until the daemon reads it or exits.
bool Connection::StillFrozen() const {
  int unread = 0;
  return frozen_ && ioctl(socket_.get(), SIOCOUTQ, &unread) == 0 && unread != 0;
}

void Connection::Close() { MarkLost("was disconnected"); }

Error Connection::MarkLost(std::string_view cause, bool frozen) {
  const std::scoped_lock lock(loss_mutex_);
  if (!loss_) {
    loss_.emplace(ErrorCode::kDaemonLost, fmt::format("gradbusd at {:?} {}", path_, cause));
    frozen_ = frozen;
    if (frozen) shm::Send(socket_.get(), shm::Release());  // It names no buffer; see StillFrozen().
    shutdown(socket_.get(), SHUT_RDWR);
  }
  return *loss_;
}

}  // namespace gradbus::client
