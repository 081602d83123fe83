#pragma once

#include <atomic>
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
  // `patience` is how long the daemon may stay silent.
  Connection(std::string path, UniqueFd socket, Milliseconds patience);

  const shm::HelloReply& daemon() const { return daemon_; }
  // Throws unless the daemon has the feature, which lets it take `what`.
  void Require(uint64_t feature, std::string_view what) const;
  Milliseconds patience() const { return patience_; }
  bool forked() const { return fork_guard_.forked(); }

  // Sends `message`, waits for the reply, and throws the error in it.
  template <class Message>
  void Call(const Message& message, Milliseconds patience, int fd = -1) {
    Exchange(std::as_bytes(std::span(&message, 1)), fd, patience);
  }

  uint64_t NewBufferNumber() { return ++last_buffer_; }
  // Does not wait for the daemon.
  void Release(uint64_t buffer);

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
  void Send(std::span<const std::byte> message, int fd, Milliseconds patience);
  bool Await(short events, Time deadline) const;  // NOLINT(google-runtime-int): as in pollfd.
  // Returns the first cause.
  Error Lose(std::string_view cause);

  const std::string path_;
  const Milliseconds patience_;
  UniqueFd socket_;
  const ForkGuard fork_guard_{socket_};
  UniqueFd doorbell_;
  shm::HelloReply daemon_;

  std::atomic<uint64_t> last_buffer_ = shm::kStagedBuffer;
  std::mutex exchange_mutex_;
  std::mutex loss_mutex_;
  std::optional<Error> loss_;
};

}  // namespace gradbus::client
