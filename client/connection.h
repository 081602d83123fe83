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
  // Exchanges hellos. The daemon has `hello_timeout` to answer that, and `timeout` for the rest.
  Connection(std::string path, UniqueFd socket, Milliseconds timeout, Milliseconds hello_timeout);

  const shm::HelloReply& daemon() const { return daemon_; }
  const std::string& path() const { return path_; }
  Milliseconds timeout() const { return timeout_; }

  // Sends `message`, and returns the reply or throws the error in it.
  template <class Message>
  shm::Packet Call(const Message& message, Milliseconds timeout, int fd = -1) {
    return Exchange(std::as_bytes(std::span(&message, 1)), fd, timeout);
  }

  // Sends a request that may be answered with kPending, and polls for its outcome for as long as
  // the daemon keeps answering. Other threads' calls go through meanwhile.
  template <class Message>
  void CallAndPoll(const Message& message, int fd = -1) {
    const std::scoped_lock lock(pending_mutex_);
    AwaitResult(Call(message, timeout_, fd).type());
  }

  // Sends `message` and discards the reply. If none has come after `short_timeout` and `may_skip`
  // returns true, it stops waiting; otherwise it waits up to `timeout`.
  template <class Message>
  void CallOrSkipReply(const Message& message, Milliseconds short_timeout,
                       const std::function<bool()>& may_skip, Milliseconds timeout) {
    const std::scoped_lock lock(exchange_mutex_);
    SendRequest(std::as_bytes(std::span(&message, 1)), -1, timeout);
    if (AwaitReply(Clock::now() + short_timeout) || may_skip()) return;
    if (!AwaitReply(Clock::now() + timeout)) throw MarkFrozen(timeout);
  }

  // Sends a message that gets no reply.
  template <class Message>
  void Notify(const Message& message) {
    Send(std::as_bytes(std::span(&message, 1)), -1, timeout_);
  }

  uint64_t NewBufferNumber() { return ++last_buffer_; }
  // These send the message of the same name, which gets no reply.
  void Release(uint64_t buffer);
  void Warn(std::string_view text);

  void RingDoorbell() const;
  // Rings the doorbell if the daemon sleeps. Call it after a seq_cst store to a channel's counter.
  void WakeDaemon(shm::ChannelHeader& channel) const {
    if (channel.daemon_asleep.load() != 0 && channel.daemon_asleep.exchange(0) != 0) RingDoorbell();
  }

  // Waits up to `timeout` for the session to end, and returns why if it has.
  std::optional<Error> AwaitLoss(Milliseconds timeout);
  // Ends the session because the daemon has been silent for `silence`.
  Error MarkFrozen(Milliseconds silence);
  // Returns whether the session has ended that way, so that the daemon may yet resume its work.
  bool frozen() const { return frozen_; }
  // Returns whether such a daemon has neither resumed nor exited since.
  bool StillFrozen() const;
  void Close();

 private:
  shm::Packet Exchange(std::span<const std::byte> message, int fd, Milliseconds timeout);
  void AwaitResult(shm::MessageType answer);
  void SendRequest(std::span<const std::byte> message, int fd, Milliseconds timeout);
  // Returns the reply to the latest request, or nothing if the deadline passes.
  std::optional<shm::Packet> AwaitReply(Time deadline);
  void Send(std::span<const std::byte> message, int fd, Milliseconds timeout);
  bool Await(short events, Time deadline) const;  // NOLINT(google-runtime-int): as in pollfd.
  // Shuts the socket, and returns the error that ended the session first.
  Error MarkLost(std::string_view cause, bool frozen = false);

  const std::string path_;
  const Milliseconds timeout_;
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
  std::atomic<bool> frozen_ = false;
};

}  // namespace gradbus::client
