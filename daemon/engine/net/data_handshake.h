#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "daemon/auth/handshake.h"
#include "daemon/engine/net/socket_stream.h"
#include "daemon/engine/transport.h"

namespace gradbus::engine::net {

// Opens a data connection. The end that connects names the group and both nodes. Each end then
// proves that it holds the job's secret, and no frame is sent or read before the other's proof.
class DataHandshake {
 public:
  struct Hello {
    std::array<char, Transport::kGroupIdBytes> group{};
    uint32_t from = 0;
    uint32_t to = 0;
    std::array<char, auth::Handshake::kNonceBytes> nonce{};
  };

  // These borrow `tls`, which may be null. The first starts to connect, and throws if it cannot.
  DataHandshake(const NetAddress& address, const auth::TlsContext* tls, Hello hello,
                std::string secret);
  DataHandshake(UniqueFd accepted, const auth::TlsContext* tls);

  // Returns whether the connection is open. Throws if it cannot be.
  bool Advance();
  // Whether it has accepted a Hello, and cannot go on without that group's secret.
  bool needs_secret() const { return state_ == State::kAwaitingSecret; }
  void SetSecret(std::string secret);

  const Hello& hello() const { return hello_; }
  SocketStream& stream() { return stream_; }

 private:
  enum class State : uint8_t {
    kConnecting,
    kAwaitingChallenge,
    kAwaitingHello,
    kAwaitingSecret,
    kAwaitingProof,
    kOpen
  };

  // Returns whether that many bytes are in `incoming_`.
  bool Receive(size_t bytes);
  void CheckProof(auth::Handshake::Role role, std::string_view proof) const;

  SocketStream stream_;
  const auth::TlsContext* const tls_;
  State state_;
  Hello hello_;
  std::string secret_;
  auth::Handshake handshake_;
  std::string outgoing_;
  std::string incoming_;
};

}  // namespace gradbus::engine::net
