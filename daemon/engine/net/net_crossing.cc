#include "daemon/engine/net/net_crossing.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "daemon/engine/host/kernel.h"
#include "daemon/plan/note.h"

namespace gradbus::engine::net {
namespace {

using Topic = plan::Post::Topic;

// An operation is small if a node can send it to all the others in so many bytes.
constexpr uint64_t kSmallBytes = uint64_t{64} << 10;

struct CardHeader {
  uint32_t chunk_bytes = 0;
  std::array<char, 12> kernels{};
};

CardHeader OwnHeader(StagingGeometry staging) {
  CardHeader header = {staging.slot_bytes};
  std::string_view(KernelTarget()).copy(header.kernels.data(), header.kernels.size());
  return header;
}

}  // namespace

NetCrossing::NetCrossing(const Means& means, const plan::Layout& layout, const plan::Path& path)
    : means_(means), pipeline_(means.host), link_(means.ucx, layout, path) {}

std::string NetCrossing::Card() const {
  return plan::Pack(OwnHeader(means_.staging)) + link_.address();
}

void NetCrossing::Connect(const std::vector<std::string>& cards) {
  const plan::Layout& layout = link_.layout();
  const CardHeader own = OwnHeader(means_.staging);
  std::vector<std::string_view> addresses(cards.begin(), cards.end());
  try {
    for (int node = 0; node < layout.nodes(); ++node) {
      CardHeader header;
      plan::Unpack(addresses[node], header);
      if (addresses[node].empty()) plan::ThrowBadNote();
      same_kernels_ &= header.kernels == own.kernels;
      if (header.chunk_bytes == own.chunk_bytes) continue;
      throw Error(ErrorCode::kMismatch,
                  fmt::format("nodes disagree on the chunk size: {} has {} bytes but {} has {}; "
                              "start every gradbusd with the same --chunk-size",
                              layout.names[layout.here], own.chunk_bytes, layout.names[node],
                              header.chunk_bytes),
                  RankList::Of(layout.RanksOn(layout.here) | layout.RanksOn(node)));
    }
    link_.Connect(addresses);
    connected_ = true;
  } catch (const Error& error) {
    refusal_ = error;
  }
  link_.on_event();
}

void NetCrossing::Serve(Owner owner) {
  owner_ = std::move(owner);
  link_.on_event = owner_.wake;
  link_.on_question = [this](std::string_view question) {
    uint64_t operation = 0;
    if (question.size() == sizeof(operation)) plan::Unpack(question, operation);
    return plan::Pack(owner_.awaited ? owner_.awaited(operation) : RankSet());
  };
}

void NetCrossing::CheckHealth() const {
  if (refusal_) throw Error(*refusal_);
  link_.CheckPeers();
}

void NetCrossing::Start(const plan::Plan& plan, std::span<const Request* const> ranks,
                        std::span<Time> arrivals) {
  plan_ = &plan;
  ranks_ = ranks;
  agreement_.emplace(link_, finished_ + 1, ranks, arrivals);
  announced_ = tallied_ = false;
  own_stats_ = {};
  UpdateWatch();
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): Start() has made the agreement.

NetCrossing::Way NetCrossing::ChooseWay() const {
  if (plan_->steps().count() == 0) return Way::kEmpty;
  if (agreement_->own().gpu != kHost) return Way::kGpus;
  const OpSpec& spec = plan_->spec();
  const uint64_t bytes = plan_->total_elements() * SizeOf(spec.reduce_type);
  const bool small = plan_->steps().count() == 1 && !spec.schedule.accumulates &&
                     bytes * (link_.layout().nodes() - 1) <= kSmallBytes;
  return small && same_kernels_ ? Way::kSmall : Way::kPipeline;
}

void NetCrossing::Announce(Agreement& agreement) {
  way_ = ChooseWay();
  if (way_ == Way::kSmall) {
    small_.Plan({plan_, ranks_, &link_.layout(), /*redundant=*/true}, 0, 0);
    small_.Run(0, own_stats_);
  }
  for (const int node : link_.layout().Peers()) {
    std::string cargo;
    if (way_ == Way::kSmall) {
      const std::span<std::byte> partials = small_.Outgoing(0, node);
      cargo = plan::Pack(own_stats_.nonfinite_ranks);
      cargo.append(reinterpret_cast<const char*>(partials.data()), partials.size());
    }
    agreement.Announce(node, cargo);
  }
}

bool NetCrossing::Agree() {
  CheckHealth();
  if (!connected_) return false;
  if (!std::exchange(announced_, true)) Announce(*agreement_);
  if (!agreement_->Reach()) return false;
  if (way_ == Way::kGpus) StartGpus(*agreement_);
  if (way_ == Way::kPipeline) {
    const OpKind kind = plan_->spec().kind;
    const bool chunked = kind != OpKind::kAllReduce && kind != OpKind::kBroadcast;
    pipeline_.Start({plan_, ranks_, &link_.layout()}, {owner_.tenant, kind},
                    /*interleave=*/chunked && !agreement_->staged());
  }
  return true;
}

plan::Crossing::Progress NetCrossing::Run(uint64_t ready_steps, OpStats& stats) {
  CheckHealth();
  const uint64_t steps = plan_->steps().count();
  Progress progress = {false, steps, true};
  if (way_ == Way::kSmall) {
    FinishSmall(*agreement_);
    stats = own_stats_;
  } else if (way_ != Way::kEmpty) {
    progress.moved =
        way_ == Way::kGpus ? AdvanceGpus() : pipeline_.Advance(link_, ready_steps, own_stats_);
    progress.finished_steps = way_ == Way::kGpus ? slice_.begin : pipeline_.finished();
    progress.done = progress.finished_steps == steps && ExchangeTallies(stats);
  }
  if (progress.done) {
    ++finished_;
    plan_ = nullptr;
    agreement_.reset();
    inquiring_ = false;
    UpdateWatch();
  }
  return progress;
}

// NOLINTEND(bugprone-unchecked-optional-access)

void NetCrossing::FinishSmall(const Agreement& agreement) {
  for (const int node : link_.layout().Peers()) {
    std::string_view cargo = agreement.CargoOf(node);
    RankSet nonfinite;
    plan::Unpack(cargo, nonfinite);
    own_stats_.nonfinite_ranks |= nonfinite & link_.layout().RanksOn(node);
    const std::span<std::byte> partials = small_.Incoming(0, node);
    if (cargo.size() != partials.size()) plan::ThrowBadNote();
    std::ranges::copy(std::as_bytes(std::span(cargo)), partials.begin());
  }
  small_.Run(1, own_stats_);
}

void NetCrossing::StartGpus(const Agreement& agreement) {
  if (!gpu_lane_) gpu_lane_ = means_.gpus.OpenLaneAcross(owner_.tenant, link_);
  far_requests_.resize(ranks_.size());
  all_requests_.assign(ranks_.begin(), ranks_.end());
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (ranks_[rank] != nullptr) continue;
    far_requests_[rank].gpu = agreement.GpuOf(static_cast<int>(rank));
    all_requests_[rank] = &far_requests_[rank];
  }
  slice_ = {};
}

bool NetCrossing::AdvanceGpus() {
  const uint64_t steps = plan_->steps().count();
  if (slice_.empty()) {
    if (slice_.begin == steps) return false;
    slice_.end = std::min(steps, slice_.begin + gpu_lane_->max_slice());
    gpu_lane_->Start(*plan_, all_requests_, slice_);
  }
  if (!gpu_lane_->TryFinish(own_stats_)) return false;
  slice_.begin = slice_.end;
  return true;
}

// Every node adds them in the same order, and so gets the same bits.
bool NetCrossing::ExchangeTallies(OpStats& stats) {
  if (!std::exchange(tallied_, true))
    link_.SendAll(Topic::kTally, finished_ + 1, plan::Pack(own_stats_));
  std::vector<Link::Note> notes = link_.TakeAll(Topic::kTally, finished_ + 1);
  if (notes.empty()) return false;
  notes.insert(notes.begin() + link_.layout().here, {plan::Pack(own_stats_), {}});
  for (const Link::Note& note : notes) {
    std::string_view bytes = note.bytes;
    OpStats tally;
    plan::Unpack(bytes, tally);
    stats += tally;
  }
  stats.nonfinite_ranks &= AllRanks(static_cast<int>(ranks_.size()));
  return true;
}

void NetCrossing::Cancel() {
  pipeline_.Cancel();
  if (gpu_lane_) gpu_lane_->Cancel();
  plan_ = nullptr;
  agreement_.reset();
  inquiring_ = false;
  UpdateWatch();
  owner_ = {};
  link_.on_event = [] {};
}

void NetCrossing::Inquire() {
  // The answers to one that an operation's end overtook.
  for (const int node : link_.layout().Peers()) link_.Take(node, Topic::kAnswer, inquiries_);
  inquiring_ = true;
  UpdateWatch();
  link_.SendAll(Topic::kQuestion, ++inquiries_, plan::Pack(finished_ + 1));
}

std::optional<RankSet> NetCrossing::Answer() {
  CheckHealth();
  const std::vector<Link::Note> notes = link_.TakeAll(Topic::kAnswer, inquiries_);
  if (notes.empty()) return std::nullopt;
  inquiring_ = false;
  UpdateWatch();
  RankSet late;
  for (const Link::Note& note : notes) {
    std::string_view bytes = note.bytes;
    RankSet there;
    plan::Unpack(bytes, there);
    late |= there;
  }
  return late & AllRanks(static_cast<int>(link_.layout().node_of.size()));
}

}  // namespace gradbus::engine::net
