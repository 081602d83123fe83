#include "daemon/engine/cuda/cuda_lane.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace gradbus::engine::cuda {

void CudaLane::Start(const plan::Plan& plan, std::span<const Request* const> ranks,
                     Range /*steps*/) {
  plan_ = &plan;
  ranks_ = ranks;
  CheckDevices();
  if (RanksOn(DeviceOf(0)).count() == ranks.size() && !options_.always_nccl) return;
  exchange_.emplace(board_, options_.exchange_bytes, ArithmeticOfPlan(),
                    IsReducing(plan.spec().kind), Moves());
}

bool CudaLane::TryFinish(OpStats& stats) {
  try {
    if (!exchange_) return AdvanceFused(stats);
    if (!exchange_->Advance(stats)) return false;
    exchange_.reset();
    return true;
  } catch (const Error& error) {
    Blame(error);
  }
}

void CudaLane::Cancel() {
  exchange_.reset();
  if (launcher_ == nullptr) return;
  launcher_->Drain();
  DeviceOf(0).Return(std::exchange(launcher_, nullptr));
}

RankSet CudaLane::RanksOn(const Device& device) const {
  RankSet ranks;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) ranks[rank] = &DeviceOf(rank) == &device;
  return ranks;
}

void CudaLane::CheckDevices() const {
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    const Device& device = DeviceOf(rank);
    if (const auto& fault = device.fault()) {
      const RankSet ranks = RanksOn(device);
      throw Error(fault->code(), fmt::format("{}: {}", DescribeRanks(ranks), fault->what()),
                  RankList::Of(ranks));
    }
    if (ranks_.size() > kMaxRanksPerGpu && RanksOn(device).count() > kMaxRanksPerGpu) {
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
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    DeviceOf(rank).Diagnose();
    everyone.set(rank);
  }
  CheckDevices();
  throw Error(error.code(), fmt::format("{}: {}", DescribeRanks(everyone), error.what()),
              RankList::Of(everyone));
}

Arithmetic CudaLane::ArithmeticOfPlan() const {
  const OpSpec& spec = plan_->spec();
  return {
      .input_type = spec.input_type,
      .reduce_type = spec.reduce_type,
      .output_type = spec.output_type,
      .reduction = spec.reduction,
      .factor = Factor(spec.reduction, spec.scale, ranks_.size()),
      .divisor = spec.reduction == Reduction::kAverage ? static_cast<uint32_t>(ranks_.size()) : 1,
      .verbatim = !IsReducing(spec.kind) && spec.input_type == spec.output_type};
}

CUdeviceptr CudaLane::Input(const plan::Piece& piece, int rank) const {
  return std::bit_cast<CUdeviceptr>(ranks_[rank]->memory[piece.tensor].input) +
         plan_->InputOffset(piece, rank);
}

CUdeviceptr CudaLane::Output(const plan::Piece& piece, int rank) const {
  return std::bit_cast<CUdeviceptr>(ranks_[rank]->memory[piece.tensor].output) +
         plan_->OutputOffset(piece, rank);
}

std::vector<Move> CudaLane::Moves() const {
  std::vector<Move> moves;
  plan_->ForEachPiece({0, plan_->total_elements()}, [&](const plan::Piece& piece) {
    Move& move = moves.emplace_back(piece.elements.size());
    for (const int rank : piece.sources) {
      move.sources.push_back({rank, &DeviceOf(rank), Input(piece, rank)});
    }
    for (const int rank : piece.destinations) {
      move.destinations.push_back({rank, &DeviceOf(rank), Output(piece, rank)});
    }
  });
  return moves;
}

void CudaLane::LaunchFused() {
  std::array<CUdeviceptr, size_t{3} * kMaxRanksPerGpu> addresses;
  launcher_->Begin(ArithmeticOfPlan());
  plan_->ForEachPiece({0, plan_->total_elements()}, [&](const plan::Piece& piece) {
    size_t used = 0;
    for (const int rank : piece.sources) addresses.at(used++) = Input(piece, rank);
    for (const int rank : piece.destinations) addresses.at(used++) = Output(piece, rank);
    launcher_->Add({.count = piece.elements.size(),
                    .fan = {piece.sources.count, 0, piece.destinations.count},
                    .addresses = std::span(addresses).first(used),
                    .first_source = piece.sources.first,
                    .measured = true});
  });
  launcher_->End();
}

bool CudaLane::AdvanceFused(OpStats& stats) {
  if (launcher_ == nullptr) {
    launcher_ = DeviceOf(0).Borrow();
    if (launcher_ != nullptr) LaunchFused();
    return false;
  }
  const std::optional<Tally> tally = launcher_->TryFinish();
  if (!tally) return false;
  DeviceOf(0).Return(std::exchange(launcher_, nullptr));
  stats.sum_of_squares += tally->sum_of_squares;
  stats.nonfinite_count += tally->nonfinite_count;
  for (uint32_t rank = 0; rank < ranks_.size(); ++rank) {
    if (tally->Blames(rank)) stats.nonfinite_ranks.set(rank);
  }
  return true;
}

}  // namespace gradbus::engine::cuda
