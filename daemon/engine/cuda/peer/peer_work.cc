#include "daemon/engine/cuda/peer/peer_work.h"

#include <algorithm>
#include <map>
#include <utility>

namespace gradbus::engine::cuda {

PeerWork::PeerWork(const Dependencies& dependencies, Description description)
    : deps_(dependencies),
      method_(description.method),
      arithmetic_(description.arithmetic),
      blamed_(std::move(description.blamed)),
      may_wait_(description.may_wait),
      entry_(deps_.scheduler, deps_.operation.work->tenant) {
  for (const GpuPiece& piece : description.pieces) {
    entry_.gpus.set(deps_.operation.Find(piece.owner)->context().ordinal);
    const auto is_remote = [&](const Operand& operand) { return operand.gpu != piece.owner; };
    if (std::ranges::any_of(piece.operands, is_remote))
      deps_.operation.work->NoteGpuPath(GpuActivity::kPeerAccess);
  }
  planner_.emplace(std::move(description.pieces), method_, arithmetic_,
                   deps_.options.copy_buffer_bytes / kRoundsPerBuffer / kGranule * kGranule);
}

bool PeerWork::awaited() const { return !may_wait_ || deps_.operation.work->IsAwaited(); }

// NOLINTBEGIN(bugprone-unchecked-optional-access): the constructor makes the planner.

bool PeerWork::Advance(OpStats& stats) {
  while (TryBeginRound()) {
  }
  entry_.held = false;
  for (Round& round : rounds_) AdvanceRound(round);
  // Rounds end in order, so that the sum of squares does not depend on timing.
  for (; !rounds_.empty() && rounds_.front().phase == Phase::kDone; rounds_.pop_front()) {
    const KernelStats& seen = rounds_.front().stats;
    stats.sum_of_squares += seen.sum_of_squares;
    stats.nonfinite_count += seen.nonfinite_count;
    for (uint32_t source = 0; source < blamed_.size(); ++source) {
      if (seen.Blames(source)) stats.nonfinite_ranks.set(blamed_[source]);
    }
  }
  return rounds_.empty() && !next_ && planner_->empty();
}

bool PeerWork::TryBeginRound() {
  entry_.starved = false;
  if (!next_ && !planner_->empty()) next_ = planner_->TakeRound();
  if (!next_ || !entry_.MayBegin()) return false;
  // It takes all its memory or none, so that two rounds cannot wait for each other's.
  std::vector<MemoryPool::Block> buffers;
  std::map<int, uint64_t> addresses;
  for (const auto& [gpu, bytes] : next_->buffer_bytes) {
    buffers.push_back(deps_.operation.Find(gpu)->copy_buffer().TryAllocate(bytes, created_));
    if (buffers.back()) addresses[gpu] = *buffers.back();
  }
  if (addresses.size() != buffers.size()) {
    entry_.starved = awaited();
    return false;
  }
  double traffic = 0;
  for (const GpuPiece& piece : next_->pieces)
    traffic += static_cast<double>(piece.count * piece.operands.size());
  entry_.Charge(traffic * SizeOf(arithmetic_.input_type));
  Round& round = rounds_.emplace_back();
  round.buffers = std::move(buffers);
  round.program = planner_->Lower(*next_, std::move(addresses));
  next_.reset();
  StartPhase(round);
  return true;
}

// NOLINTEND(bugprone-unchecked-optional-access)

const std::vector<PeerCopy>& PeerWork::CopiesOf(const Round& round) {
  if (round.phase == Phase::kToOwners) return round.program.to_owners;
  return round.phase == Phase::kFromOwners ? round.program.from_owners : round.program.within_gpus;
}

void PeerWork::StartPhase(Round& round) {
  round.since = Clock::now();
  if (round.phase == Phase::kDone) return round.buffers.clear();
  if (round.phase == Phase::kKernels) {
    for (auto& [gpu, pieces] : round.program.kernels)
      round.jobs.emplace_back(deps_.operation.Find(gpu)->kernels(), arithmetic_, std::move(pieces));
    return;
  }
  using enum Device::Copies;
  const Device::Copies of_reduction = round.phase == Phase::kToOwners ? kInputs : kResults;
  round.copies.Start(CopiesOf(round), method_ == PeerMethod::kCopy ? kPlain : of_reduction,
                     deps_.operation);
}

void PeerWork::AdvanceRound(Round& round) {
  while (round.phase != Phase::kDone &&
         (round.phase == Phase::kKernels ? PollKernels(round) : round.copies.Poll())) {
    RecordPhase(round);
    round.phase = static_cast<Phase>(static_cast<int>(round.phase) + 1);
    StartPhase(round);
  }
}

bool PeerWork::PollKernels(Round& round) {
  const bool urgent = awaited() || entry_.IsInTheWay();
  bool done = true;
  round.stats = {};
  for (KernelQueue::Job& job : round.jobs) {
    const KernelStats* seen = job.Poll(urgent);
    if (seen != nullptr) round.stats += *seen;
    done &= seen != nullptr;
    entry_.held |= job.launched() == kNever;
  }
  return done;
}

void PeerWork::RecordPhase(const Round& round) const {
  using enum GpuActivity::Span::Kind;
  const Work& work = *deps_.operation.work;
  if (round.phase != Phase::kKernels) {
    uint64_t bytes = 0;
    for (const PeerCopy& copy : CopiesOf(round)) bytes += copy.bytes;
    if (bytes != 0) work.NoteGpuSpan({kCopies, round.since, Clock::now(), bytes});
  } else if (!round.jobs.empty()) {
    const Time launched =
        std::ranges::max_element(round.jobs, {}, &KernelQueue::Job::launched)->launched();
    work.NoteGpuSpan({kBatchWait, round.since, launched});
    work.NoteGpuSpan({kKernels, launched, Clock::now()});
  }
}

}  // namespace gradbus::engine::cuda
