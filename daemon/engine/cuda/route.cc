#include "daemon/engine/cuda/route.h"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "daemon/engine/numerics.h"

namespace gradbus::engine::cuda {
namespace {

std::set<int> GpusOf(const std::vector<Place>& places) {
  std::set<int> gpus;
  for (const Place& place : places) gpus.insert(place.gpu);
  return gpus;
}

// `like` is a leg without GPUs and moves.
void AddMove(Stage& stage, Leg like, Move move) {
  std::set<int> gpus = GpusOf(move.destinations);
  like.scatters = like.role != Role::kCopy && gpus.size() == 1;
  gpus.merge(GpusOf(move.sources));
  like.gpus.assign(gpus.begin(), gpus.end());
  auto leg = std::ranges::find_if(stage, [&](const Leg& other) {
    return other.gpus == like.gpus && other.scatters == like.scatters;
  });
  if (leg == stage.end()) leg = stage.insert(leg, std::move(like));
  leg->moves.push_back(std::move(move));
}

}  // namespace

std::vector<int> Leg::SourceRanks(int gpu) const {
  if (!reads_inputs) return {};
  std::set<int> ranks;
  for (const Move& move : moves) {
    for (const Place& source : move.sources) {
      if (source.gpu == gpu) ranks.insert(source.rank);
    }
  }
  return {ranks.begin(), ranks.end()};
}

Arithmetic ArithmeticOf(const plan::Plan& plan) {
  const OpSpec& spec = plan.spec();
  return {.input_type = spec.input_type,
          .reduce_type = spec.reduce_type,
          .output_type = spec.output_type,
          .reduction = spec.reduction,
          .factor = Factor(spec.reduction, spec.scale, plan.world_size()),
          .divisor = spec.reduction == Reduction::kAverage ? plan.world_size() : 1,
          .verbatim = !IsReducing(spec.kind) && spec.input_type == spec.output_type};
}

uint64_t Addresses::Input(const plan::Piece& piece, int rank) const {
  return std::bit_cast<uint64_t>(ranks[rank]->memory[piece.tensor].input) +
         plan->InputOffset(piece, rank);
}

uint64_t Addresses::Accumulator(const plan::Piece& piece, int rank) const {
  return std::bit_cast<uint64_t>(ranks[rank]->memory[piece.tensor].accumulator) +
         plan->AccumulatorOffset(piece, rank);
}

uint64_t Addresses::Output(const plan::Piece& piece, int rank) const {
  return std::bit_cast<uint64_t>(ranks[rank]->memory[piece.tensor].output) +
         plan->OutputOffset(piece, rank);
}

std::vector<Stage> Route(const Addresses& addresses) {
  const plan::Plan& plan = *addresses.plan;
  Leg accumulating;
  accumulating.role = Role::kAccumulate;
  accumulating.arithmetic = ArithmeticOf(plan);
  accumulating.arithmetic.output_type = plan.spec().reduce_type;
  Leg delivering;
  delivering.role = IsReducing(plan.spec().kind) ? Role::kReduce : Role::kCopy;
  delivering.arithmetic = ArithmeticOf(plan);
  delivering.reads_inputs = !plan.spec().schedule.accumulates;
  if (!delivering.reads_inputs) delivering.arithmetic.input_type = plan.spec().reduce_type;

  std::vector<Stage> stages(2);
  plan.ForEachPiece(addresses.positions, [&](const plan::Piece& piece) {
    const auto places = [&](plan::Ranks ranks, auto address) {
      std::vector<Place> found;
      for (const int rank : ranks) {
        const int gpu = addresses.GpuOf(rank);
        found.push_back({rank, gpu, addresses.IsHere(gpu) ? (addresses.*address)(piece, rank) : 0});
      }
      return found;
    };
    const uint64_t count = piece.elements.size();
    const std::vector<Place> accumulators = places(piece.accumulators, &Addresses::Accumulator);
    for (uint32_t a = 0; a < accumulators.size(); ++a) {
      AddMove(stages[0], accumulating,
              {count, places(piece.SourcesOf(a), &Addresses::Input), {accumulators[a]}, false});
    }
    if (piece.destinations.count == 0) return;
    AddMove(stages[1], delivering,
            {count, accumulators.empty() ? places(piece.sources, &Addresses::Input) : accumulators,
             places(piece.destinations, &Addresses::Output), piece.measured});
  });
  for (Stage& stage : stages) {
    std::erase_if(stage, [&](const Leg& leg) {
      return std::ranges::none_of(leg.gpus, [&](int gpu) { return addresses.IsHere(gpu); });
    });
  }
  std::erase_if(stages, [](const Stage& stage) { return stage.empty(); });
  return stages;
}

}  // namespace gradbus::engine::cuda
