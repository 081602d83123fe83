#include "daemon/engine/cuda/nccl/collective.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "daemon/engine/wire_format.h"

namespace gradbus::engine::cuda {
namespace {

using Method = BufferLayout::Method;
using PackedRange = BufferLayout::PackedRange;

constexpr size_t kRoundsInFlight = 3;
// One more block leaves room for another collective to prepare its first round.
constexpr uint64_t kBlocksPerBuffer = kRoundsInFlight + 1;
// Gathered partial results are folded this many at a time, since a kernel cannot take thousands.
constexpr size_t kFoldRadix = 4;

// Whether partial sums of `type` with that sum of squares could overflow when they are added. In
// float64 the squares overflow long before the sums do.
bool AreLarge(DataType type, double sum_of_squares) {
  constexpr double kLarge = plan::kLargePartial;
  return type == DataType::kFloat64 ? !std::isfinite(sum_of_squares)
                                    : sum_of_squares >= kLarge * kLarge;
}

}  // namespace

Collective::Collective(const Dependencies& dependencies, const OpSpec& spec, const TransferSet& set)
    : deps_(dependencies),
      spec_(spec),
      set_(set),
      layout_(spec, set, operation().ranks,
              deps_.peers.options.nccl_buffer_bytes / kBlocksPerBuffer) {
  for (int region = 0; region < std::ssize(set.gpus); ++region) {
    if (devices_.emplace_back(operation().Find(set.gpus[region])) != nullptr)
      participants_.push_back({region, operation().MembersOf(set.cliques[region])});
  }
}

bool Collective::ChecksOverflow() const {
  return layout_.method() == Method::kAdd && plan::PartialsMayOverflow(spec_);
}

bool Collective::Advance(OpStats& stats) {
  if (rounds_.empty() && !Connect()) return false;
  if (deps_.bootstrap == nullptr && !admission_) {
    admission_.emplace(deps_.scheduler.admission(), operation().work->tenant);
    for (const Device* device : devices_) admission_->gpus.set(device->context().ordinal);
  }
  while (rounds_.size() < kRoundsInFlight && !layout_.empty()) {
    BufferLayout::Round next = layout_.TakeRound();
    rounds_.emplace_back().layout = std::move(next);
  }
  for (const Round* earlier = nullptr; Round& round : rounds_) {
    AdvanceRound(round, earlier);
    earlier = &round;
  }
  // A reservation without a packed round could hold up the collective that has the memory for one.
  const auto needs_gpus = [](const Round& round) {
    return round.state == Round::State::kPacked || round.state == Round::State::kInNccl;
  };
  if (std::ranges::none_of(rounds_, needs_gpus)) reservation_.reset();
  for (; !rounds_.empty() && rounds_.front().state == Round::State::kDone; rounds_.pop_front())
    stats += rounds_.front().stats;
  if (!rounds_.empty() || !layout_.empty()) return false;
  if (discarded_.empty()) return true;
  layout_.GatherSourcesOf(std::exchange(discarded_, {}));
  return false;
}

bool Collective::Connect() {
  const bool spans_nodes = SpansNodes();
  if (spans_nodes && !communicator_)
    communicator_ = deps_.bootstrap->CommunicatorFor(set_.gpus, devices_);
  if (spans_nodes && !communicator_) return false;
  if (communicator_) {
    if (const auto& failure = communicator_->failure()) {
      if (spans_nodes || !communicator_->ever_connected()) throw Error(*failure);
      // The communicator failed under another group, which is no reason to fail this one.
      reservation_.reset();
      communicator_.reset();
    }
  }
  if (!communicator_) communicator_ = deps_.communicators.Get(devices_);
  return communicator_->ever_connected();
}

void Collective::AdvanceRound(Round& round, const Round* earlier) {
  using enum Round::State;
  const auto follows = [earlier](Round::State state) {
    return earlier == nullptr || earlier->state >= state;
  };
  if (round.state == kPlanned && follows(kPacking) && TryAllocate(round)) Pack(round);
  if (round.state == kPacking) {
    const std::optional<OpStats> seen = PollWorks(round);
    if (seen && follows(kPacked)) FinishPacking(round, *seen);
  }
  // Other nodes may be waiting for this one to pass reports on.
  const std::optional<bool> may_overflow = MayOverflow(round);
  if (round.state == kPacked && follows(kCalled) && TryCall(round)) round.state = kInNccl;
  if (round.state == kInNccl && TryFinishCall(round)) round.state = kCalled;
  if (round.state == kCalled && may_overflow && follows(kFolding)) {
    if (*may_overflow) {
      discarded_.insert(discarded_.end(), round.layout.ranges.begin(), round.layout.ranges.end());
      round.state = kDone;
    } else {
      FoldOrUnpack(round);
    }
  }
  if (round.state != kFolding && round.state != kUnpacking) return;
  const std::optional<OpStats> seen = PollWorks(round);
  if (!seen) return;
  if (round.state == kFolding) return FoldOrUnpack(round);
  round.stats += *seen;
  round.state = kDone;
}

bool Collective::TryAllocate(Round& round) {
  if (admission_ && !admission_->MayBegin()) return false;
  std::vector<MemoryPool::Block> blocks;
  blocks.reserve(participants_.size());
  for (const Participant& participant : participants_)
    blocks.push_back(devices_[participant.region]->nccl_buffer().TryAllocate(
        round.layout.block_bytes, created_));
  if (std::ranges::count(blocks, nullptr) != 0) return false;
  round.layout.call.blocks = std::move(blocks);
  if (admission_) admission_->Charge(static_cast<double>(round.layout.block_bytes));
  return true;
}

Operand Collective::OperandAt(const Round& round, size_t participant, uint64_t offset) const {
  return {set_.gpus[participants_[participant].region],
          *round.layout.call.blocks[participant] + offset};
}

// `packer` is null unless the work packs for that participant.
void Collective::StartWork(Round& round, const OpSpec& spec, std::vector<GpuPiece> pieces,
                           const Participant* packer) const {
  PeerWork::Description description;
  description.method = OnlyCopies(spec) ? PeerMethod::kCopy : PeerMethod::kKernel;
  description.arithmetic = operation().ArithmeticOf(spec);
  description.arithmetic.makes_partials = packer != nullptr && IsReducing(spec.kind);
  description.pieces = std::move(pieces);
  if (packer != nullptr && set_.transfers[0].reads_inputs()) description.blamed = packer->members;
  round.works.emplace_back(deps_.peers, std::move(description));
}

std::optional<OpStats> Collective::PollWorks(Round& round) {
  round.work_stats.resize(round.works.size());
  bool done = true;
  for (auto stats = round.work_stats.begin(); PeerWork& work : round.works)
    done &= work.Advance(*stats++);
  if (!done) return std::nullopt;
  // They are added in order, so that the sum of squares does not depend on timing.
  OpStats total;
  for (const OpStats& each : round.work_stats) total += each;
  return total;
}

void Collective::Pack(Round& round) const {
  const bool copies = layout_.method() == Method::kCopy;
  for (size_t index = 0; index < participants_.size(); ++index) {
    const Participant& participant = participants_[index];
    std::vector<GpuPiece> pieces;
    for (const PackedRange& packed : round.layout.ranges) {
      GpuPiece all;
      const uint32_t sources =
          operation().Append(packed.transfer->sources, packed.range, participant.members, all);
      const uint32_t each = layout_.method() == Method::kGatherSources ? 1 : sources;
      const uint64_t offset = layout_.PackingOffset(round.layout, packed, participant.region);
      for (uint32_t first = 0; first < sources; first += each) {
        const std::span operands = std::span(all.operands).subspan(first, each);
        GpuPiece& piece =
            pieces.emplace_back(GpuPiece{packed.range.elements.size(),
                                         {each, 0, 1},
                                         {operands.begin(), operands.end()},
                                         all.first_source + first,
                                         // A cast is measured here, since what follows only copies.
                                         copies ? packed.transfer->measured : ChecksOverflow()});
        piece.operands.push_back(OperandAt(round, index, offset + (first * packed.stride)));
        piece.owner = (copies ? piece.operands.front() : piece.operands.back()).gpu;
      }
    }
    StartWork(round, plan::PartialSpec(spec_, layout_.wire_type()), std::move(pieces),
              &participant);
  }
  round.state = Round::State::kPacking;
}

void Collective::FinishPacking(Round& round, const OpStats& seen) const {
  round.state = Round::State::kPacked;
  round.works.clear();
  round.stats.nonfinite_ranks = seen.nonfinite_ranks;
  if (layout_.method() == Method::kCopy) round.stats = seen;
  if (!ChecksOverflow()) return;
  round.large_partials = AreLarge(layout_.wire_type(), seen.sum_of_squares);
  // The reports travel while NCCL runs, and so cost no time.
  if (SpansNodes())
    round.overflow_report.emplace(deps_.bootstrap->ReportOverflow(set_.gpus, round.large_partials));
}

std::optional<bool> Collective::MayOverflow(Round& round) {
  if (!round.overflow_report) return round.large_partials;
  const std::string* any = round.overflow_report->Poll();
  return any != nullptr ? std::optional(UnpackAs<uint8_t>(*any) != 0) : std::nullopt;
}

bool Collective::TryCall(Round& round) {
  if (!Connect()) return false;
  if (!reservation_)
    reservation_.emplace(deps_.scheduler, *communicator_, operation().work->priority());
  if (!reservation_->TryAcquire()) return false;
  round.called = Clock::now();
  communicator_->Start(round.layout.call);
  return true;
}

bool Collective::TryFinishCall(const Round& round) {
  if (const auto& failure = communicator_->failure()) throw Error(*failure);
  if (!communicator_->idle()) return false;
  // Other collectives may use the GPUs between two rounds.
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
  reservation_->Release(static_cast<double>(round.layout.call.region_bytes) * devices_.size());
  operation().work->NoteGpuSpan(
      {GpuActivity::Span::Kind::kNccl, round.called, Clock::now(), round.layout.block_bytes});
  return true;
}

void Collective::FoldOrUnpack(Round& round) const {
  round.works.clear();
  round.work_stats.clear();
  const bool folds =
      layout_.method() == Method::kGatherPartials && devices_.size() > round.spacing * kFoldRadix;
  const OpSpec spec = plan::CombineSpec(spec_, layout_.wire_type());
  for (size_t index = 0; index < participants_.size(); ++index) {
    StartWork(round, folds ? plan::PartialSpec(spec, layout_.wire_type()) : spec,
              folds ? Folds(round, index) : Unpacking(round, index), nullptr);
  }
  if (folds) round.spacing *= kFoldRadix;
  round.state = folds ? Round::State::kFolding : Round::State::kUnpacking;
}

// Each few partial results are folded into the first of them.
std::vector<GpuPiece> Collective::Folds(const Round& round, size_t participant) const {
  std::vector<GpuPiece> pieces;
  for (const PackedRange& packed : round.layout.ranges) {
    const std::vector<uint64_t> offsets = layout_.ResultOffsets(round.layout, packed);
    for (size_t first = 0; first < offsets.size(); first += round.spacing * kFoldRadix) {
      GpuPiece& piece = pieces.emplace_back();
      for (size_t at = first; at < offsets.size() && piece.operands.size() < kFoldRadix;
           at += round.spacing)
        piece.operands.push_back(OperandAt(round, participant, offsets[at]));
      piece.count = packed.range.elements.size();
      piece.counts = {static_cast<uint32_t>(piece.operands.size()), 0, 1};
      piece.owner = piece.operands.emplace_back(OperandAt(round, participant, offsets[first])).gpu;
    }
  }
  return pieces;
}

std::vector<GpuPiece> Collective::Unpacking(const Round& round, size_t participant) const {
  const auto& [region, members] = participants_[participant];
  std::vector<GpuPiece> pieces;
  for (const PackedRange& packed : round.layout.ranges) {
    const plan::Transfer& transfer = *packed.transfer;
    const std::vector<uint64_t> offsets = layout_.ResultOffsets(round.layout, packed);
    GpuPiece piece;
    for (size_t at = 0; at < offsets.size(); at += round.spacing)
      piece.operands.push_back(OperandAt(round, participant, offsets[at]));
    const uint32_t sources = piece.operands.size();
    const uint32_t destinations =
        operation().Append(transfer.destinations, packed.range, members, piece);
    if (destinations == 0) continue;
    piece.count = packed.range.elements.size();
    piece.counts = CountsOf(transfer.stage, sources, destinations);
    // Of the cliques that get a result, only the first measures it.
    piece.measured =
        transfer.measured &&
        operation().ranks.clique_of[transfer.destinations.ranks.first] == set_.cliques[region];
    piece.owner = piece.counts.accumulators != 0 ? piece.operands.back().gpu : set_.gpus[region];
    pieces.push_back(std::move(piece));
  }
  return pieces;
}

}  // namespace gradbus::engine::cuda
