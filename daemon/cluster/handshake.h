#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace gradbus::cluster {

// The challenges with which two daemons prove to each other that they hold a job's secret, without
// sending it. A proof is an HMAC-SHA-256 of both nonces, so it is of no use on another stream.
struct Handshake {
  enum class Role : uint8_t { kClient, kServer };

  // Returns random bytes, and throws if there are none.
  static std::string CreateNonce();

  // These throw unless both nonces have the size of CreateNonce()'s.
  std::string Prove(Role role, std::string_view secret) const;
  // Takes the same time wherever a wrong proof differs.
  bool Verify(Role role, std::string_view secret, std::string_view proof) const;

  std::string client_nonce;
  std::string server_nonce;
};

}  // namespace gradbus::cluster
