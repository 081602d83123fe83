#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "base/unique_fd.h"
#include "daemon/auth/tls.h"

namespace gradbus::engine::net {

// The bytes of one TCP connection, with or without TLS. Nothing blocks.
class SocketStream {
 public:
  explicit SocketStream(UniqueFd socket) : socket_(std::move(socket)) {}

  int descriptor() const { return socket_.get(); }
  // Encrypts all that follows.
  void StartTls(const auth::TlsContext& context, auth::TlsContext::Side side) {
    tls_.emplace(context.Open(socket_.get(), side));
  }

  // These return how many bytes they have moved, which is 0 if they would have to wait. They throw
  // once the connection has ended. After 0, the next Write() must begin with the same bytes.
  size_t Write(std::span<const std::byte> first, std::span<const std::byte> second = {});
  size_t Read(std::span<std::byte> bytes);

  // Whether the last Write() or Read() waits for the socket to become writable.
  bool awaits_writable() const { return write_blocked_ || read_blocked_; }
  // Whether Read() may return more although the socket is not readable.
  bool has_buffered() const;

 private:
  // Returns whether TLS waits to write, or else to read. Throws if it has failed.
  bool TlsAwaitsWritable() const;

  UniqueFd socket_;
  std::optional<auth::TlsContext::Session> tls_;
  bool write_blocked_ = false;
  bool read_blocked_ = false;
};

}  // namespace gradbus::engine::net
