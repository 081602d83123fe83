#include "daemon/auth/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <vector>

#include "base/error.h"

namespace gradbus::auth {
namespace {

using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;

std::unique_ptr<BIO, decltype(&BIO_free)> ReaderOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

std::vector<Certificate> CertificatesOf(const std::string& pem) {
  const auto reader = ReaderOf(pem);
  std::vector<Certificate> certificates;
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, nullptr, nullptr))
    certificates.emplace_back(next, X509_free);
  ERR_clear_error();
  return certificates;
}

void CheckFiles(bool usable) {
  if (usable) return;
  ERR_clear_error();
  Throw(ErrorCode::kInvalidArgument,
        "cannot set up TLS; check that --tls-cert, --tls-key and --tls-ca are PEM files, and that "
        "the key is the certificate's");
}

}  // namespace

TlsContext::TlsContext(const TlsFiles& files) : context_(SSL_CTX_new(TLS_method()), SSL_CTX_free) {
  SSL_CTX* context = context_.get();
  const std::vector<Certificate> chain = CertificatesOf(files.certificate);
  const std::vector<Certificate> authorities = CertificatesOf(files.authority);
  // An empty password keeps OpenSSL from asking for one at the terminal.
  std::string password;
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(ReaderOf(files.key).get(), nullptr, nullptr, password.data()),
      EVP_PKEY_free);
  CheckFiles(context != nullptr && key && !chain.empty() && !authorities.empty() &&
             SSL_CTX_use_certificate(context, chain[0].get()) == 1 &&
             SSL_CTX_use_PrivateKey(context, key.get()) == 1 &&
             SSL_CTX_check_private_key(context) == 1);
  // Only some connections check the name, so a job would fail by where its nodes are.
  if (X509_check_host(chain[0].get(), kCertificateName, 0, 0, nullptr) != 1) {
    Throw(ErrorCode::kInvalidArgument,
          "tls-cert is not issued for the name {0}; make one with subjectAltName=DNS:{0}",
          kCertificateName);
  }
  for (size_t i = 1; i < chain.size(); ++i)
    CheckFiles(SSL_CTX_add1_chain_cert(context, chain[i].get()) == 1);
  for (const Certificate& authority : authorities)
    CheckFiles(X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get()) == 1);

  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  // As in gRPC, the authority need not be a root.
  X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context), X509_V_FLAG_PARTIAL_CHAIN);
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384");
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  // Otherwise each record would take two reads.
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, size_t{64} << 10);
}

TlsContext::Session TlsContext::Open(int socket, Side side) const {
  Session session(SSL_new(context_.get()), SSL_free);
  if (!session || SSL_set_fd(session.get(), socket) != 1 ||
      (side == Side::kClient &&
       X509_VERIFY_PARAM_set1_host(SSL_get0_param(session.get()), kCertificateName, 0) != 1)) {
    Throw(ErrorCode::kResourceExhausted, "cannot start TLS: {}", TakeTlsError());
  }
  side == Side::kClient ? SSL_set_connect_state(session.get())
                        : SSL_set_accept_state(session.get());
  return session;
}

std::string TakeTlsError() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "the connection was closed";
}

}  // namespace gradbus::auth
