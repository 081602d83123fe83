#include "daemon/engine/host/step.h"

#include <array>

#include "base/limits.h"
#include "daemon/engine/host/kernel.h"

namespace gradbus::engine {

OpStats RunStep(const plan::Plan& plan, std::span<const Request* const> ranks, uint64_t step) {
  const OpSpec& spec = plan.spec();
  const Steps& steps = plan.steps();
  std::array<const std::byte*, kMaxWorldSize> sources;
  std::array<std::byte*, kMaxWorldSize> destinations;
  OpStats stats;
  for (Range left = steps.Positions(step); !left.empty();) {
    const plan::Piece piece = plan.FirstPiece(left);
    for (auto rank = static_cast<int>(piece.sources.begin); piece.sources.Holds(rank); ++rank) {
      const Request& request = *ranks[rank];
      const std::byte* input = request.memory[piece.tensor].input;
      const uint64_t index =
          piece.elements.begin - InputRange(spec.kind, request.shapes[piece.tensor], rank).begin;
      sources[rank] = input != nullptr ? input + (index * SizeOf(spec.input_type))
                                       : request.staging + steps.InputOffset(step, piece.position);
    }
    for (auto rank = static_cast<int>(piece.destinations.begin); piece.destinations.Holds(rank);
         ++rank) {
      const Request& request = *ranks[rank];
      std::byte* output = request.memory[piece.tensor].output;
      const uint64_t index =
          piece.elements.begin - OutputRange(spec.kind, request.shapes[piece.tensor], rank).begin;
      destinations[rank] = output != nullptr
                               ? output + (index * SizeOf(spec.output_type))
                               : request.staging + steps.OutputOffset(step, piece.position);
    }
    RunKernel({.spec = spec,
               .sources = {&sources[piece.sources.begin], piece.sources.size()},
               .destinations = {&destinations[piece.destinations.begin], piece.destinations.size()},
               .first_source_rank = static_cast<int>(piece.sources.begin),
               .count = piece.elements.size()},
              stats);
    left.begin += piece.elements.size();
  }
  return stats;
}

}  // namespace gradbus::engine
