#include "daemon/auth/handshake.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/sha.h>

#include "base/error.h"
#include "base/job_secret.h"

namespace gradbus::auth {
namespace {

static_assert(Handshake::kProofBytes == SHA256_DIGEST_LENGTH);

unsigned char* BytesOf(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

}  // namespace

std::string RandomBytes(size_t count) {
  std::string bytes(count, '\0');
  if (RAND_bytes(BytesOf(bytes), static_cast<int>(count)) != 1)
    Throw(ErrorCode::kInternal, "OpenSSL has no random numbers; check its configuration");
  return bytes;
}

std::string Handshake::Prove(Role role, std::string_view secret) const {
  if (client_nonce.size() != kNonceBytes || server_nonce.size() != kNonceBytes)
    Throw(ErrorCode::kUnsupported, "sent what this gradbusd cannot read");
  // The role keeps one side's proof from being sent back as the other's.
  std::string text = (role == Role::kClient ? "gradbus client" : "gradbus server") + client_nonce +
                     server_nonce + purpose;
  std::string proof(kProofBytes, '\0');
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()), BytesOf(text), text.size(),
           BytesOf(proof), nullptr) == nullptr) {
    Throw(ErrorCode::kInternal, "OpenSSL has no HMAC-SHA-256; check its configuration");
  }
  return proof;
}

std::string Handshake::JobTag(std::string_view secret) const {
  const std::string_view part = PublicPartOf(secret);
  if (part.empty()) return "";
  return Handshake{client_nonce, client_nonce, "job tag"}.Prove(Role::kClient, part);
}

bool Handshake::Verify(Role role, std::string_view secret, std::string_view proof) const {
  const std::string expected = Prove(role, secret);
  return proof.size() == expected.size() &&
         CRYPTO_memcmp(proof.data(), expected.data(), expected.size()) == 0;
}

}  // namespace gradbus::auth
