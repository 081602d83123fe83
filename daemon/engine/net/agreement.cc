#include "daemon/engine/net/agreement.h"

#include <algorithm>

#include "daemon/plan/mismatch.h"
#include "daemon/plan/note.h"

namespace gradbus::engine::net {
namespace {

using Topic = plan::Post::Topic;

static_assert(sizeof(OpSpec) == 32 && sizeof(TensorShape) == 32, "padding would enter the digest");

// All that ranks must agree on.
std::string Terms(const Request& request) {
  OpSpec spec = request.spec;
  spec.scale += 0.0;  // The two zeros are equal.
  std::string terms = plan::Pack(spec, int32_t{request.gpu == kHost ? kHost : 0});
  terms.append(reinterpret_cast<const char*>(request.shapes.data()),
               request.shapes.size() * sizeof(TensorShape));
  return terms;
}

}  // namespace

Agreement::Agreement(Link& link, uint64_t operation, std::span<const Request* const> ranks,
                     std::span<Time> times)
    : link_(link),
      operation_(operation),
      ranks_(ranks),
      times_(times),
      awaited_(link.layout().Peers()),
      cargo_(link.layout().nodes()),
      gpus_(ranks.size(), kHost) {
  const std::vector<int> local = Members(link.layout().RanksOn(link.layout().here));
  first_rank_ = local.front();
  const std::string terms = Terms(own());
  digest_ = plan::DigestOf(std::as_bytes(std::span(terms)));
  staged_ = std::ranges::any_of(local, [&](int rank) { return ranks[rank]->staging != nullptr; });
  announcement_ = plan::Pack(digest_, static_cast<uint8_t>(staged_));
  // Clocks differ between nodes, but ages do not.
  const Time now = Clock::now();
  for (const int rank : local) {
    const Clock::duration age = now - std::min(now, times[rank]);
    announcement_ += plan::Pack(static_cast<int16_t>(ranks[rank]->gpu), age);
  }
}

void Agreement::Announce(int node, std::string_view cargo) const {
  link_.Send(node, Topic::kArrival, operation_, std::string(announcement_).append(cargo));
}

bool Agreement::Reach() {
  std::erase_if(awaited_, [this](int node) {
    const auto note = link_.Take(node, Topic::kArrival, operation_);
    if (note) Read(node, *note);
    return note.has_value();
  });
  for (const int node : dissenters_) HearDissent(node);
  return awaited_.empty() && dissenters_.empty();
}

RankSet Agreement::Absent() const {
  RankSet absent;
  for (const int node : awaited_) absent |= link_.layout().RanksOn(node);
  return absent;
}

void Agreement::Read(int node, const Link::Note& note) {
  std::string_view bytes = note.bytes;
  uint64_t digest = 0;
  uint8_t staged = 0;
  plan::Unpack(bytes, digest, staged);
  if (digest != digest_) return Dissent(node);
  staged_ |= staged != 0;
  for (const int rank : Members(link_.layout().RanksOn(node))) {
    int16_t gpu = 0;
    Clock::duration age{};
    plan::Unpack(bytes, gpu, age);
    if ((gpu == kHost) != (own().gpu == kHost) || gpu < kHost) plan::ThrowBadNote();
    gpus_[rank] = gpu;
    times_[rank] = note.received - std::clamp<Clock::duration>(age, {}, kMaxTimeout);
  }
  cargo_[node] = bytes;
}

void Agreement::Dissent(int node) {
  dissenters_.push_back(node);
  link_.Send(node, Topic::kDissent, operation_, Terms(own()));
}

void Agreement::HearDissent(int node) {
  const auto note = link_.Take(node, Topic::kDissent, operation_);
  if (!note) return;
  std::string_view bytes = note->bytes;
  Request theirs;
  plan::Unpack(bytes, theirs.spec, theirs.gpu);
  CheckSpec(theirs.spec);
  while (!bytes.empty()) plan::Unpack(bytes, theirs.shapes.emplace_back());
  plan::CheckMatch(first_rank_, own(), Members(link_.layout().RanksOn(node)).front(), theirs);
  plan::ThrowBadNote();
}

}  // namespace gradbus::engine::net
