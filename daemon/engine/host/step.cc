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
  plan.ForEachPiece(steps.Positions(step), [&](const plan::Piece& piece) {
    const std::byte** source = sources.data();
    for (const int rank : piece.sources) {
      const std::byte* input = ranks[rank]->memory[piece.tensor].input;
      *source++ = input != nullptr ? input + plan.InputOffset(piece, rank)
                                   : ranks[rank]->staging + steps.InputOffset(step, piece.position);
    }
    std::byte** destination = destinations.data();
    for (const int rank : piece.destinations) {
      std::byte* output = ranks[rank]->memory[piece.tensor].output;
      *destination++ = output != nullptr
                           ? output + plan.OutputOffset(piece, rank)
                           : ranks[rank]->staging + steps.OutputOffset(step, piece.position);
    }
    RunKernel({.spec = spec,
               .sources = {sources.data(), source},
               .destinations = {destinations.data(), destination},
               .first_source_rank = static_cast<int>(piece.sources.first),
               .count = piece.elements.size()},
              stats);
  });
  return stats;
}

}  // namespace gradbus::engine
