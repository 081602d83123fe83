#include "daemon/engine/net/data_handshake.h"

#include <utility>

#include "daemon/engine/wire_format.h"
#include "daemon/loop/tcp.h"

namespace gradbus::engine::net {
namespace {

using auth::Handshake;

std::string PurposeOf(const DataHandshake::Hello& hello) {
  return Pack(hello.group, hello.from, hello.to);
}

UniqueFd ConnectTo(const NetAddress& address) {
  UniqueFd socket = OpenTcpSocket(address);
  if (const int error = StartConnecting(socket, address))
    throw Error(ErrorCode::kRankLost, DescribeErrno(error));
  return socket;
}

}  // namespace

DataHandshake::DataHandshake(const NetAddress& address, const auth::TlsContext* tls, Hello hello,
                             std::string secret)
    : stream_(ConnectTo(address)),
      tls_(tls),
      state_(State::kConnecting),
      hello_(hello),
      secret_(std::move(secret)),
      handshake_{Handshake::CreateNonce(), "", PurposeOf(hello)},
      outgoing_(1, kDataConnectionByte) {
  handshake_.client_nonce.copy(hello_.nonce.data(), hello_.nonce.size());
}

DataHandshake::DataHandshake(UniqueFd accepted, const auth::TlsContext* tls)
    : stream_(std::move(accepted)), tls_(tls), state_(State::kAwaitingHello) {
  if (tls_ != nullptr) stream_.StartTls(*tls_, auth::TlsContext::Side::kServer);
}

void DataHandshake::SetSecret(std::string secret) {
  secret_ = std::move(secret);
  handshake_ = {
      {hello_.nonce.data(), hello_.nonce.size()}, Handshake::CreateNonce(), PurposeOf(hello_)};
  outgoing_ = handshake_.server_nonce + handshake_.Prove(Handshake::Role::kServer, secret_);
  state_ = State::kAwaitingProof;
}

bool DataHandshake::Receive(size_t bytes) {
  while (incoming_.size() < bytes) {
    std::array<char, sizeof(Hello) + Handshake::kProofBytes> buffer{};
    const size_t read =
        stream_.Read(std::as_writable_bytes(std::span(buffer).first(bytes - incoming_.size())));
    if (read == 0) return false;
    incoming_.append(buffer.data(), read);
  }
  return true;
}

void DataHandshake::CheckProof(Handshake::Role role, std::string_view proof) const {
  if (!handshake_.Verify(role, secret_, proof))
    Throw(ErrorCode::kRankLost, "the other end does not hold the job's ticket");
}

bool DataHandshake::Advance() {
  for (;;) {
    while (!outgoing_.empty()) {
      const size_t written = stream_.Write(std::as_bytes(std::span(outgoing_)));
      if (written == 0) return false;
      outgoing_.erase(0, written);
    }
    switch (state_) {
      case State::kConnecting:
        if (tls_ != nullptr) stream_.StartTls(*tls_, auth::TlsContext::Side::kClient);
        outgoing_ = Pack(hello_);
        state_ = State::kAwaitingChallenge;
        break;
      case State::kAwaitingChallenge:
        if (!Receive(Handshake::kNonceBytes + Handshake::kProofBytes)) return false;
        handshake_.server_nonce = incoming_.substr(0, Handshake::kNonceBytes);
        CheckProof(Handshake::Role::kServer, incoming_.substr(Handshake::kNonceBytes));
        outgoing_ = handshake_.Prove(Handshake::Role::kClient, secret_);
        state_ = State::kOpen;
        break;
      case State::kAwaitingHello:
        if (!Receive(sizeof(Hello))) return false;
        hello_ = UnpackAs<Hello>(std::exchange(incoming_, {}));
        state_ = State::kAwaitingSecret;
        return false;
      case State::kAwaitingSecret:
        // The other end says nothing now, so this only notices that it has gone.
        if (Receive(1)) ThrowBadMessage();
        return false;
      case State::kAwaitingProof:
        if (!Receive(Handshake::kProofBytes)) return false;
        CheckProof(Handshake::Role::kClient, incoming_);
        state_ = State::kOpen;
        break;
      case State::kOpen:
        return true;
    }
  }
}

}  // namespace gradbus::engine::net
