#include "client/exchange.h"

#include <xmmintrin.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "client/host_copy.h"
#include "kernel/kernel.h"
#include "plan/transfers.h"

namespace gradbus::client {
namespace {

using shm::Phase;

constexpr size_t IndexOf(Phase phase) { return static_cast<size_t>(phase); }

bool Includes(const plan::Ranks& ranks, uint32_t rank) {
  const uint32_t distance = rank - ranks.first;
  return rank >= ranks.first && distance % ranks.stride == 0 &&
         distance / ranks.stride < ranks.count;
}

// Gives the thread the daemon's floating-point modes while it lives. A trainer's thread may flush
// subnormal numbers to zero, round in another way, or trap.
class DefaultFloatModes {
 public:
  DefaultFloatModes() { _mm_setcsr(_MM_MASK_MASK); }
  DefaultFloatModes(const DefaultFloatModes&) = delete;
  DefaultFloatModes& operator=(const DefaultFloatModes&) = delete;
  ~DefaultFloatModes() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
};

}  // namespace

Exchange::Exchange(int file, StagingGeometry staging, int world_size)
    : staging_(staging), segment_(file, staging, world_size) {
  shapes_.reserve(kMaxTensorsPerOp);
  memory_.reserve(kMaxTensorsPerOp);
  plan_.Reserve(kMaxTensorsPerOp);
}

bool Exchange::Suits(const OpSpec& spec, std::span<const TensorShape> shapes, const Steps& steps,
                     int world_size) {
  const bool casts = spec.reduce_type != spec.input_type || spec.output_type != spec.input_type;
  // Several shard groups would gather different elements into the same place of a cell.
  const bool repeats =
      spec.kind == OpKind::kAllGather && std::ranges::any_of(shapes, &TensorShape::shard_size);
  return !casts && !repeats && !spec.schedule.accumulates && steps.count() > 1 &&
         steps.count() * TasksPerStep(world_size) <= shm::kMaxExchangeTasks;
}

void Exchange::AddTensor(const TensorShape& shape, Memory memory) {
  shapes_.push_back(shape);
  memory_.push_back(memory);
}

void Exchange::Start(const OpSpec& spec, const RankAssignment& assignment) {
  rank_ = assignment.rank;
  world_size_ = assignment.world_size;
  plan_.Reset(spec, shapes_, world_size_, staging_);
  element_bytes_ = SizeOf(spec.input_type);
  outgrows_cache_ = plan_.OutgrowsCache();
  tasks_ = plan_.steps().count() * TasksPerStep(world_size_);
  rounds_ = {rounds_.end, rounds_.end + ((tasks_ + world_size_ - 1) / world_size_)};
  stats_ = {};
  running_ = true;
}

bool Exchange::AllHaveFinished(Phase phase, uint64_t rounds) const {
  const auto ranks = std::span(segment_.header().ranks).first(world_size_);
  return std::ranges::all_of(ranks, [&](const shm::ExchangeHeader::Counters& counters) {
    return counters.rounds[IndexOf(phase)].load(std::memory_order_acquire) >= rounds;
  });
}

bool Exchange::MayBegin(Phase phase) const {
  const uint64_t round = next_[IndexOf(phase)];
  if (round == rounds_.end) return false;
  if (phase == Phase::kCompute) return AllHaveFinished(Phase::kPublish, round + 1);
  if (phase == Phase::kCollect) return AllHaveFinished(Phase::kCompute, round + 1);
  // The round's cells are free once everybody has collected what they held before.
  return round < shm::kExchangeRounds ||
         AllHaveFinished(Phase::kCollect, round + 1 - shm::kExchangeRounds);
}

bool Exchange::Advance() {
  for (const Phase phase : {Phase::kPublish, Phase::kCompute, Phase::kCollect}) {
    if (!MayBegin(phase)) continue;
    const DefaultFloatModes modes;
    uint64_t& round = next_[IndexOf(phase)];
    FindOwnCpu();
    Run(phase, round);
    segment_.header().ranks[rank_].rounds[IndexOf(phase)].store(++round, std::memory_order_release);
    signal().Notify();
    if (next_[IndexOf(Phase::kCollect)] == rounds_.end) Finish();
    return true;
  }
  return false;
}

void Exchange::Run(Phase phase, uint64_t round) {
  const uint64_t parts = TasksPerStep(world_size_);
  for (int turn = 1; turn <= world_size_; ++turn) {
    // Ranks begin at different sections, so that they do not all read one rank's cells at once.
    const int section = (rank_ + turn) % world_size_;
    const Range numbers = {tasks_ * section / world_size_, tasks_ * (section + 1) / world_size_};
    if (round - rounds_.begin >= numbers.size()) continue;
    // Each section begins at another place, or a whole round of an all-to-all would go to one rank.
    const uint64_t start = numbers.size() * section / world_size_;
    const uint64_t number = numbers.begin + ((start + round - rounds_.begin) % numbers.size());
    Task task = {number,  plan_.steps().Positions(number / parts, number % parts, parts),
                 round,   section,
                 section, (section + 1) % world_size_};
    // The source of a copy is the only rank that has it without another copy.
    if (!IsReducing(plan_.spec().kind) && !task.positions.empty())
      task.worker = task.result_rank =
          static_cast<int>(plan_.FirstPiece(task.positions).sources.first);
    if (task.worker == rank_) {
      if (phase == Phase::kCompute) Compute(task);
      continue;
    }
    if (phase == Phase::kCompute) continue;
    plan_.ForEachPiece(task.positions, [&](const plan::Piece& piece) {
      const size_t bytes = piece.range.elements.size() * element_bytes_;
      if (phase == Phase::kPublish && Includes(piece.sources, rank_))
        std::memcpy(InCell(rank_, task, piece), InInput(piece), bytes);
      if (phase != Phase::kCollect || !Includes(piece.destinations, rank_)) return;
      const std::byte* result = InCell(task.result_rank, task, piece);
      if (BypassesCache(piece)) return CopyPastCache({InOutput(piece), {result, bytes}});
      std::memcpy(InOutput(piece), result, bytes);
    });
  }
}

void Exchange::Compute(const Task& task) {
  OpStats stats;
  plan_.ForEachPiece(task.positions, [&](const plan::Piece& piece) {
    std::array<const std::byte*, shm::kMaxExchangeRanks> sources;
    for (size_t i = 0; const int rank : piece.sources)
      sources[i++] = rank == rank_ ? InInput(piece) : InCell(rank, task, piece);
    std::array<std::byte*, 2> destinations;
    size_t count = 0;
    const bool receives = Includes(piece.destinations, rank_);
    if (receives && (IsReducing(plan_.spec().kind) || InOutput(piece) != sources[0]))
      destinations[count++] = InOutput(piece);
    const bool shares = piece.destinations.count > (receives ? 1U : 0U);
    if (shares) destinations[count++] = InCell(task.result_rank, task, piece);
    RunKernel({.spec = plan::SpecOf(plan_, plan::Stage::kDeliver),
               .sources = {sources.data(), piece.sources.count},
               .destinations = {destinations.data(), count},
               .first_source_rank = static_cast<int>(piece.sources.first),
               .count = piece.range.elements.size(),
               .bypass_cache = receives && !shares && BypassesCache(piece)},
              stats);
  });
  segment_.sums()[task.number] = std::exchange(stats.sum_of_squares, 0);
  stats_ += stats;
}

bool Exchange::BypassesCache(const plan::Piece& piece) const {
  const bool in_place = Includes(piece.sources, rank_) && InInput(piece) == InOutput(piece);
  return outgrows_cache_ && !in_place;  // What was just read is in the cache anyway.
}

void Exchange::FindOwnCpu() {
  const auto ranks = std::span(segment_.header().ranks).first(world_size_);
  ranks[rank_].cpu.store(sched_getcpu(), std::memory_order_relaxed);
  std::array<int, shm::kMaxExchangeRanks> cpus;
  std::ranges::transform(ranks, cpus.begin(), [](const shm::ExchangeHeader::Counters& counters) {
    return counters.cpu.load(std::memory_order_relaxed);
  });
  spreader_.Spread({cpus.data(), ranks.size()}, rank_);
  ranks[rank_].cpu.store(sched_getcpu(), std::memory_order_relaxed);
}

void Exchange::Finish() {
  if (rank_ == 0)
    stats_.sum_of_squares = std::accumulate(segment_.sums(), segment_.sums() + tasks_, 0.0);
  shapes_.clear();
  memory_.clear();
  running_ = false;
}

std::byte* Exchange::InCell(int rank, const Task& task, const plan::Piece& piece) const {
  // Every operation begins with the same cells, which are the likeliest to be in the cache.
  return segment_.cell(world_size_, rank, task.round - rounds_.begin, task.section) +
         ((piece.range.position - task.positions.begin) * element_bytes_);
}

const std::byte* Exchange::InInput(const plan::Piece& piece) const {
  const Range held = InputRange(plan_.spec(), shapes_[piece.range.tensor], rank_);
  return memory_[piece.range.tensor].input +
         ((piece.range.elements.begin - held.begin) * element_bytes_);
}

std::byte* Exchange::InOutput(const plan::Piece& piece) const {
  const Range held = OutputRange(plan_.spec(), shapes_[piece.range.tensor], rank_);
  return memory_[piece.range.tensor].output +
         ((piece.range.elements.begin - held.begin) * element_bytes_);
}

}  // namespace gradbus::client
