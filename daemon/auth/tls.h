#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>

#include "base/tls_files.h"

namespace gradbus::auth {

// Every daemon's certificate bears this name, since its address may change with every job.
inline constexpr const char* kCertificateName = "gradbusd";

// Makes TLS 1.3 sessions in which both ends show a certificate from one authority.
class TlsContext {
 public:
  using Session = std::unique_ptr<SSL, void (*)(SSL*)>;
  enum class Side : bool { kClient, kServer };

  // Takes the contents of the files. Throws if they are unusable.
  explicit TlsContext(const TlsFiles& files);

  // Returns a session on a socket, which it does not own. Its first read or write shakes hands.
  Session Open(int socket, Side side) const;

 private:
  std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context_;
};

// Returns the cause of this thread's last error in OpenSSL, and forgets it.
std::string TakeTlsError();

}  // namespace gradbus::auth
