#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace gradbus::auth {

// Throws if there are none.
std::string RandomBytes(size_t count);

// The challenges with which two daemons prove to each other that they hold a job's secret, without
// sending it. A proof is an HMAC-SHA-256 of both nonces, so it is of no use on another connection.
struct Handshake {
  enum class Role : uint8_t { kClient, kServer };

  static constexpr size_t kNonceBytes = 32;
  static constexpr size_t kProofBytes = 32;

  static std::string CreateNonce() { return RandomBytes(kNonceBytes); }

  // These throw unless both nonces have kNonceBytes.
  std::string Prove(Role role, std::string_view secret) const;
  // Takes the same time wherever a wrong proof differs.
  bool Verify(Role role, std::string_view secret, std::string_view proof) const;

  // Returns a proof of the secret without its job key, or nothing if it has none. It needs only the
  // client's nonce, and lets the server tell a wrong key from an unknown job.
  std::string JobTag(std::string_view secret) const;

  std::string client_nonce;
  std::string server_nonce;
  // What the connection is for, so that a proof opens no other kind.
  std::string purpose{};  // NOLINT(readability-redundant-member-init)
};

}  // namespace gradbus::auth
