#include "daemon/engine/cuda/cuda_lane.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>

#include "daemon/engine/cuda/exchange.h"

namespace gradbus::engine::cuda {
namespace {

constexpr auto kEveryRank = [] {
  std::array<int, kMaxRanksPerGpu> ranks{};
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}();

// For a leg that stays on one GPU.
void AddMoves(const Leg& leg, std::span<const int> source_ranks, Launcher& launcher) {
  std::vector<CUdeviceptr> addresses;
  for (const Move& move : leg.moves) {
    addresses.clear();
    for (const Place& source : move.sources) addresses.push_back(source.address);
    for (const Place& destination : move.destinations) addresses.push_back(destination.address);
    launcher.Add({move.count, leg.FanOf(move.sources.size(), move.destinations.size()), addresses,
                  PlaceOf(move.sources[0].rank, source_ranks), move.measured});
  }
}

}  // namespace

void CudaLane::Start(const plan::Plan& plan, std::span<const Request* const> ranks, Range steps) {
  addresses_ = {&plan, ranks, plan.steps().Positions(steps), far_ ? &far_->layout() : nullptr};
  claim_.kind = plan.spec().kind;
  CheckDevices();
  if (far_) far_->LineUp(OwnDevices());
  if (!far_ && RanksOn(*DeviceOf(0)).count() == ranks.size() && !options_.always_nccl) {
    fused_.emplace(*DeviceOf(0), claim_.tenant, ArithmeticOf(plan),
                   std::span(kEveryRank).first(ranks.size()),
                   [this](Launcher& launcher) { AddPieces(launcher); });
  } else {
    stages_ = Route(addresses_);
    stage_ = 0;
  }
}

bool CudaLane::TryFinish(OpStats& stats) {
  const CallWatchdog::Call call(watchdog_, "launching or polling an operation");
  try {
    if (far_ && !far_->TakeTurn()) return false;
    if (!(fused_ ? fused_->Advance(stats) : AdvanceRoute(stats))) return false;
  } catch (const Error& error) {
    Blame(error);
  }
  Cancel();
  return true;
}

void CudaLane::Cancel() {
  const CallWatchdog::Call call(watchdog_, "ending an operation");
  fused_.reset();
  legs_.clear();
  stages_.clear();
  if (far_) far_->Leave();
}

void CudaLane::AddPieces(Launcher& launcher) const {
  std::array<CUdeviceptr, size_t{3} * kMaxRanksPerGpu> words;
  addresses_.plan->ForEachPiece(addresses_.positions, [&](const plan::Piece& piece) {
    size_t used = 0;
    for (const int rank : piece.sources) words.at(used++) = addresses_.Input(piece, rank);
    for (const int rank : piece.accumulators)
      words.at(used++) = addresses_.Accumulator(piece, rank);
    for (const int rank : piece.destinations) words.at(used++) = addresses_.Output(piece, rank);
    launcher.Add({.count = piece.elements.size(),
                  .fan = {piece.sources.count, piece.accumulators.count, piece.destinations.count},
                  .addresses = std::span(words).first(used),
                  .first_source = piece.sources.first,
                  .measured = piece.measured});
  });
}

void CudaLane::StartLeg(const Leg& leg) {
  RunningLeg& running = legs_.emplace_back();
  Devices regions;
  for (const int gpu : leg.gpus) regions.push_back(Find(gpu));
  std::ranges::remove_copy(regions, std::back_inserter(running.devices), nullptr);
  if (leg.gpus.size() > 1 || options_.always_nccl) {
    running.task = std::make_unique<Exchange>(board_, far_.get(), regions, options_.exchange_bytes,
                                              leg, claim_);
    return;
  }
  running.source_ranks = leg.SourceRanks(leg.gpus[0]);
  running.task = std::make_unique<FusedPass>(
      *regions[0], claim_.tenant, leg.arithmetic, running.source_ranks,
      [&](Launcher& launcher) { AddMoves(leg, running.source_ranks, launcher); });
}

bool CudaLane::AdvanceRoute(OpStats& stats) {
  for (; stage_ < stages_.size(); ++stage_) {
    if (legs_.empty()) {
      for (const Leg& leg : stages_[stage_]) StartLeg(leg);
    }
    // Across nodes, every GPU must take its legs in the same order.
    Devices taken;
    for (RunningLeg& leg : legs_) {
      const bool waits = std::ranges::find_first_of(leg.devices, taken) != leg.devices.end();
      if (leg.task && !waits && leg.task->Advance(leg.stats)) leg.task.reset();
      if (leg.task && far_) taken.insert(taken.end(), leg.devices.begin(), leg.devices.end());
    }
    if (std::ranges::any_of(legs_, [](const RunningLeg& leg) { return leg.task != nullptr; })) {
      return false;
    }
    for (const RunningLeg& leg : legs_) stats += leg.stats;
    legs_.clear();
  }
  return true;
}

Devices CudaLane::OwnDevices() const {
  Devices own;
  for (size_t rank = 0; rank < addresses_.ranks.size(); ++rank) {
    Device* device = DeviceOf(rank);
    if (device != nullptr && std::ranges::count(own, device) == 0) own.push_back(device);
  }
  return own;
}

RankSet CudaLane::RanksOn(const Device& device) const {
  RankSet ranks;
  for (size_t rank = 0; rank < addresses_.ranks.size(); ++rank)
    ranks[rank] = DeviceOf(rank) == &device;
  return ranks;
}

void CudaLane::CheckDevices() const {
  for (size_t rank = 0; rank < addresses_.ranks.size(); ++rank) {
    if (DeviceOf(rank) == nullptr) continue;
    const Device& device = *DeviceOf(rank);
    if (const auto& fault = device.fault()) {
      const RankSet ranks = RanksOn(device);
      throw Error(fault->code(), fmt::format("{}: {}", Describe(ranks), fault->what()),
                  RankList::Of(ranks));
    }
    if (addresses_.ranks.size() > kMaxRanksPerGpu && RanksOn(device).count() > kMaxRanksPerGpu) {
      throw Error(ErrorCode::kResourceExhausted,
                  fmt::format("more than {} ranks share {}; spread them over more GPUs",
                              kMaxRanksPerGpu, device.context().uuid),
                  RankList::Of(RanksOn(device)));
    }
  }
}

// Names the ranks of the GPU that has failed. If none has, it could be any of them.
void CudaLane::Blame(const Error& error) const {
  RankSet everyone;
  for (Device* device : OwnDevices()) {
    device->Diagnose();
    everyone |= RanksOn(*device);
  }
  CheckDevices();
  throw Error(error.code(), fmt::format("{}: {}", Describe(everyone), error.what()),
              RankList::Of(everyone));
}

}  // namespace gradbus::engine::cuda
