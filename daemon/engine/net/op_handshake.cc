#include "daemon/engine/net/op_handshake.h"

#include <algorithm>

#include "daemon/engine/wire_format.h"
#include "plan/mismatch.h"

namespace gradbus::engine::net {
namespace {

using Topic = Connections::Topic;

static_assert(sizeof(OpSpec) == 32 && sizeof(TensorShape) == 32, "padding would enter the digest");

// Encodes everything that ranks must agree on.
std::string Encode(const Request& request) {
  OpSpec spec = request.spec;
  spec.scale += 0.0;  // The two zeros are equal.
  std::string encoded = Pack(spec, int32_t{request.gpu == kHost ? kHost : 0});
  encoded.append(reinterpret_cast<const char*>(request.shapes.data()),
                 request.shapes.size() * sizeof(TensorShape));
  return encoded;
}

}  // namespace

OpHandshake::OpHandshake(Connections& connections, uint64_t operation, const Work& work)
    : connections_(connections),
      operation_(operation),
      work_(work),
      awaited_(connections.topology().Peers()),
      payloads_(connections.topology().nodes()),
      gpus_(work.ranks.size(), kHost) {
  const std::vector<int> local =
      Members(connections.topology().RanksOn(connections.topology().here));
  first_rank_ = local.front();
  const std::string encoded = Encode(own());
  digest_ = DigestOf(std::as_bytes(std::span(encoded)));
  staged_ =
      std::ranges::any_of(local, [&](int rank) { return work.ranks[rank]->staging != nullptr; });
  header_ = Pack(digest_, static_cast<uint8_t>(staged_));
  // Arrivals are sent as ages, because the nodes' clocks differ.
  const Time now = Clock::now();
  for (const int rank : local) {
    const Clock::duration age = now - std::min(now, work.arrivals[rank]);
    header_ += Pack(static_cast<int16_t>(work.ranks[rank]->gpu), age);
  }
}

void OpHandshake::Send(int node, std::string_view payload) const {
  connections_.Send(node, Topic::kHandshake, operation_, std::string(header_).append(payload));
}

bool OpHandshake::TryFinish() {
  std::erase_if(awaited_, [this](int node) {
    const auto message = connections_.Take(node, Topic::kHandshake, operation_);
    if (message) Read(node, *message);
    return message.has_value();
  });
  for (const int node : mismatched_) ExplainMismatch(node);
  return awaited_.empty() && mismatched_.empty();
}

RankSet OpHandshake::AbsentRanks() const {
  RankSet absent;
  for (const int node : awaited_) absent |= connections_.topology().RanksOn(node);
  return absent;
}

void OpHandshake::Read(int node, const Connections::Message& message) {
  std::string_view bytes = message.bytes;
  uint64_t digest = 0;
  uint8_t staged = 0;
  Unpack(bytes, digest, staged);
  if (digest != digest_) {
    // Only a mismatch is worth sending every shape for.
    mismatched_.push_back(node);
    return connections_.Send(node, Topic::kMismatch, operation_, Encode(own()));
  }
  staged_ |= staged != 0;
  for (const int rank : Members(connections_.topology().RanksOn(node))) {
    int16_t gpu = 0;
    Clock::duration age{};
    Unpack(bytes, gpu, age);
    if ((gpu == kHost) != (own().gpu == kHost) || gpu < kHost) ThrowBadMessage();
    gpus_[rank] = gpu;
    work_.arrivals[rank] = message.received - std::clamp<Clock::duration>(age, {}, kMaxTimeout);
  }
  payloads_[node] = bytes;
}

void OpHandshake::ExplainMismatch(int node) {
  const auto message = connections_.Take(node, Topic::kMismatch, operation_);
  if (!message) return;
  std::string_view bytes = message->bytes;
  Request theirs;
  Unpack(bytes, theirs.spec, theirs.gpu);
  CheckSpec(theirs.spec);
  while (!bytes.empty()) Unpack(bytes, theirs.shapes.emplace_back());
  plan::CheckMatch(first_rank_, own(), Members(connections_.topology().RanksOn(node)).front(),
                   theirs);
  ThrowBadMessage();
}

}  // namespace gradbus::engine::net
