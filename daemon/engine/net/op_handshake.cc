#include "daemon/engine/net/op_handshake.h"

#include <algorithm>
#include <iterator>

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

// Every node of a group of up to kMaxReportedRanks learns all arrivals, and of a larger one this
// many. That is enough to find the median, and the straggler that comes last.
constexpr size_t kSampledArrivals = 32;

}  // namespace

RankList NonfiniteRanksOf(const Work& work, const OpStats& stats) {
  RankList ranks;
  for (size_t index = 0; index < work.ranks.size(); ++index) {
    if (stats.nonfinite_ranks[index]) ranks.Append(work.ranks[index]);
  }
  return ranks;
}

OpHandshake::OpHandshake(GroupConnections& connections, uint64_t operation, const Work& work,
                         Flags flags, StepProgram* program, OpStats& stats)
    : connections_(connections),
      operation_(operation),
      work_(work),
      program_(program),
      stats_(stats),
      flags_(flags),
      arrivals_(*work.arrivals) {
  const std::string encoded = Encode(*work.requests[0]);
  digest_ = DigestOf(std::as_bytes(std::span(encoded)));
  SendLevel();
}

void OpHandshake::ThinArrivals() {
  const size_t count = arrivals_.size();
  if (connections_.topology().world_size() <= kMaxReportedRanks || count <= kSampledArrivals)
    return;
  std::ranges::sort(arrivals_, {}, &Arrival::time);
  for (size_t i = 0; i < kSampledArrivals; ++i)
    arrivals_[i] = arrivals_[i * (count - 1) / (kSampledArrivals - 1)];
  arrivals_.resize(kSampledArrivals);
}

void OpHandshake::SendLevel() {
  if (program_ != nullptr) {
    program_->Run(level_, stats_);
    if (level_ == 0) nonfinite_ranks_ = NonfiniteRanksOf(work_, stats_);
  }
  ThinArrivals();
  std::string message =
      Pack(digest_, flags_, nonfinite_ranks_, static_cast<uint16_t>(arrivals_.size()));
  // Arrivals are sent as ages in seconds, because the nodes' clocks differ.
  const Time now = connections_.Now();
  for (const auto [rank, time] : arrivals_)
    message += Pack(static_cast<uint16_t>(rank), static_cast<float>(Seconds(now - time)));
  if (program_ != nullptr) {
    for (const auto& [dependents, region] : program_->outgoing(level_)) {
      const std::span<std::byte> data = program_->BytesOf(region);
      message.append(reinterpret_cast<const char*>(data.data()), data.size());
    }
  }
  for (const int node : connections_.tree().DependentsAt(level_))
    connections_.Send(node, Topic::kHandshake, operation_, message);
  awaited_ = connections_.tree().PartnersAt(level_);
}

bool OpHandshake::TryFinish() {
  for (const int levels = static_cast<int>(connections_.tree().levels().size()); level_ < levels;) {
    std::erase_if(awaited_, [this](int node) {
      const auto message = connections_.Take(node, Topic::kHandshake, operation_);
      if (message) Read(node, *message);
      return message.has_value();
    });
    for (const int node : mismatched_) ExplainMismatch(node);
    if (!awaited_.empty() || !mismatched_.empty()) return false;
    if (++level_ < levels) {
      SendLevel();
      continue;
    }
    ThinArrivals();
    std::ranges::copy_if(arrivals_, std::back_inserter(*work_.arrivals),
                         [this](const Arrival& each) { return work_.LocalIndexOf(each.rank) < 0; });
  }
  return true;
}

// Above the lowest level, a partner may itself be waiting for another node.
RankSet OpHandshake::AbsentRanks() const {
  RankSet absent;
  if (level_ != 0) return absent;
  for (const int node : awaited_) absent |= connections_.topology().RanksOn(node);
  return absent;
}

void OpHandshake::Read(int node, const Connections::Message& message) {
  std::string_view bytes = message.bytes;
  uint64_t digest = 0;
  Flags flags;
  RankList nonfinite_ranks;
  uint16_t arrivals = 0;
  Unpack(bytes, digest, flags, nonfinite_ranks, arrivals);
  if (digest != digest_) {
    // Only a mismatch is worth sending every shape for.
    mismatched_.push_back(node);
    return connections_.Send(node, Topic::kMismatch, operation_,
                             Pack(work_.ranks[0]) + Encode(*work_.requests[0]));
  }
  flags_.stages |= flags.stages;
  flags_.moved_gpus |= flags.moved_gpus;
  flags_.lacks_ucx |= flags.lacks_ucx;
  nonfinite_ranks_.Merge(nonfinite_ranks);
  for (; arrivals != 0; --arrivals) {
    uint16_t rank = 0;
    float age = 0;
    Unpack(bytes, rank, age);
    if (rank >= connections_.topology().world_size()) ThrowBadMessage();
    const std::chrono::duration<double> seconds(
        age > 0 ? std::min<double>(age, Seconds(kMaxTimeout)) : 0);
    arrivals_.push_back({rank, message.received - std::chrono::floor<Clock::duration>(seconds)});
  }
  if (program_ == nullptr) return;
  const auto& incoming = program_->incoming(level_);
  const auto found = incoming.find(node);
  const StepProgram::Region region =
      found != incoming.end() ? found->second : StepProgram::Region();
  if (bytes.size() != region.size && bytes.size() != region.capacity()) ThrowBadMessage();
  std::ranges::copy(std::as_bytes(std::span(bytes)), program_->RoomOf(region).begin());
}

void OpHandshake::ExplainMismatch(int node) {
  const auto message = connections_.Take(node, Topic::kMismatch, operation_);
  if (!message) return;
  std::string_view bytes = message->bytes;
  int rank = 0;
  Request theirs;
  Unpack(bytes, rank, theirs.spec, theirs.gpu);
  CheckSpec(theirs.spec);
  while (!bytes.empty()) Unpack(bytes, theirs.shapes.emplace_back());
  if (rank >= 0 && rank < connections_.topology().world_size())
    plan::CheckMatch(work_.ranks[0], *work_.requests[0], rank, theirs);
  ThrowBadMessage();
}

}  // namespace gradbus::engine::net
