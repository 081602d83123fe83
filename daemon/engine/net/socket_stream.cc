#include "daemon/engine/net/socket_stream.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/error.h"

namespace gradbus::engine::net {
namespace {

constexpr size_t kTlsRecordBytes = 16384;

[[noreturn]] void ThrowEnded(const std::string& cause) { throw Error(ErrorCode::kRankLost, cause); }

size_t BytesMoved(ssize_t result) {
  if (result < 0 && errno != EAGAIN && errno != EINTR) ThrowEnded(DescribeErrno(errno));
  return std::max<ssize_t>(result, 0);
}

iovec VectorOf(std::span<const std::byte> bytes) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): sendmsg() only reads it.
  return {const_cast<std::byte*>(bytes.data()), bytes.size()};
}

}  // namespace

// NOLINTBEGIN(bugprone-unchecked-optional-access): the callers have checked.
bool SocketStream::TlsAwaitsWritable() const {
  const int error = SSL_get_error(tls_->get(), 0);
  if (error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE)
    ThrowEnded(auth::TakeTlsError());
  return error == SSL_ERROR_WANT_WRITE;
}
// NOLINTEND(bugprone-unchecked-optional-access)

bool SocketStream::has_buffered() const { return tls_ && SSL_has_pending(tls_->get()) == 1; }

size_t SocketStream::Write(std::span<const std::byte> first, std::span<const std::byte> second) {
  size_t written = 0;
  write_blocked_ = false;
  if (!tls_) {
    std::array vectors = {VectorOf(first), VectorOf(second)};
    msghdr message{};
    message.msg_iov = vectors.data();
    message.msg_iovlen = vectors.size();
    written = BytesMoved(sendmsg(socket_.get(), &message, MSG_NOSIGNAL));
    write_blocked_ = written == 0;
    return written;
  }
  // A header shares its record, and so its packet, with what follows it.
  std::array<std::byte, kTlsRecordBytes> record;
  if (first.empty()) {
    first = second;
  } else if (first.size() < record.size() && !second.empty()) {
    second = second.first(std::min(second.size(), record.size() - first.size()));
    std::ranges::copy(second, std::ranges::copy(first, record.begin()).out);
    first = std::span(record).first(first.size() + second.size());
  }
  ERR_clear_error();
  if (SSL_write_ex(tls_->get(), first.data(), first.size(), &written) != 1)
    write_blocked_ = TlsAwaitsWritable();
  return written;
}

size_t SocketStream::Read(std::span<std::byte> bytes) {
  if (!tls_) {
    const ssize_t result = recv(socket_.get(), bytes.data(), bytes.size(), 0);
    if (result == 0) ThrowEnded("the connection was closed");
    return BytesMoved(result);
  }
  size_t read = 0;
  read_blocked_ = false;
  ERR_clear_error();
  if (SSL_read_ex(tls_->get(), bytes.data(), bytes.size(), &read) != 1)
    read_blocked_ = TlsAwaitsWritable();
  return read;
}

}  // namespace gradbus::engine::net
