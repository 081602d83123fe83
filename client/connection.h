#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "base/clock.h"
#include "base/error.h"
#include "base/unique_fd.h"
#include "client/fork_guard.h"
#include "shm/socket.h"

namespace gradbus::client {

// The client's end of a session's socket and doorbell. Any thread may call it.
//
// Once the daemon is lost it stays lost: the socket is shut, and every call throws the same error.
class Connection {
 public:
  // `patience` is how long the daemon may stay silent, and `first_patience` how long after the
  // hello.
  Connection(std::string path, UniqueFd socket, Milliseconds patience, Milliseconds first_patience);

  const shm::HelloReply& daemon() const { return daemon_; }
  Milliseconds patience() const { return patience_; }

  // Sends `message`, and returns the reply or throws the error in it.
  template <class Message>
  shm::Packet Call(const Message& message, Milliseconds patience, int fd = -1) {
    return Exchange(std::as_bytes(std::span(&message, 1)), fd, patience);
  }

  // The same for a request that may be pending. It waits for as long as the daemon keeps answering,
  // and other threads' calls go through meanwhile.
  template <class Message>
  void CallAndPoll(const Message& message, int fd = -1) {
    const std::scoped_lock lock(pending_mutex_);
    AwaitOutcome(Call(message, patience_, fd).type());
  }

  // Sends `message`, and ignores the reply. If that takes longer than `haste` and `may_go` agrees,
  // it does not even wait for it.
  template <class Message>
  void CallInHaste(const Message& message, Milliseconds haste, const std::function<bool()>& may_go,
                   Milliseconds patience) {
    const std::scoped_lock lock(exchange_mutex_);
    Ask(std::as_bytes(std::span(&message, 1)), -1, patience);
    if (AwaitReply(Clock::now() + haste) || may_go()) return;
    if (!AwaitReply(Clock::now() + patience)) throw GiveUp(patience);
  }

  uint64_t NewBufferNumber() { return ++last_buffer_; }
  // These do not wait for the daemon.
  void Release(uint64_t buffer);
  void Warn(std::string_view text);

  void RingDoorbell() const;
  // Call this after advancing a counter of `channel` with a sequentially consistent store.
  void WakeDaemon(shm::ChannelHeader& channel) const {
    if (channel.daemon_asleep.load() != 0 && channel.daemon_asleep.exchange(0) != 0) RingDoorbell();
  }

  // Waits up to `timeout` for the session to end, and returns why if it has.
  std::optional<Error> AwaitLoss(Milliseconds timeout);
  // Ends the session because the daemon has been silent for `silence`.
  Error GiveUp(Milliseconds silence);
  void Close();

 private:
  shm::Packet Exchange(std::span<const std::byte> message, int fd, Milliseconds patience);
  void AwaitOutcome(shm::MessageType answer);
  void Ask(std::span<const std::byte> message, int fd, Milliseconds patience);
  // The reply to the latest question, unless the deadline passes.
  std::optional<shm::Packet> AwaitReply(Time deadline);
  void Send(std::span<const std::byte> message, int fd, Milliseconds patience);
  bool Await(short events, Time deadline) const;  // NOLINT(google-runtime-int): as in pollfd.
  // Returns the first cause.
  Error Lose(std::string_view cause);

  const std::string path_;
  const Milliseconds patience_;
  UniqueFd socket_;
  const ForkGuard fork_guard_{&socket_};
  UniqueFd doorbell_;
  shm::HelloReply daemon_;

  std::atomic<uint64_t> last_buffer_ = shm::kStagedBuffer;
  std::mutex pending_mutex_;
  std::mutex exchange_mutex_;
  uint64_t unanswered_ = 0;
  std::mutex loss_mutex_;
  std::optional<Error> loss_;
};

}  // namespace gradbus::client
