#include "daemon/plan/plan.h"

#include <algorithm>

namespace gradbus::plan {

void Plan::Reset(const OpSpec& spec, std::span<const TensorShape> shapes, int world_size,
                 StagingGeometry staging) {
  spec_ = spec;
  shapes_ = shapes;
  world_size_ = world_size;
  starts_.assign(1, 0);
  for (const TensorShape& shape : shapes) starts_.push_back(starts_.back() + shape.count);
  steps_ = Steps(spec, total_elements(), staging);
}

Piece Plan::FirstPiece(Range positions) const {
  // The last tensor that starts here or earlier, which passes over the empty ones.
  const auto start = std::ranges::upper_bound(starts_, positions.begin) - 1;
  const auto tensor = static_cast<uint32_t>(start - starts_.begin());
  const TensorShape& shape = shapes_[tensor];
  const Ranks everyone = {0, world_size_};
  Piece piece = {
      .tensor = tensor,
      .elements = {positions.begin - *start, std::min(shape.count, positions.end - *start)},
      .position = positions.begin,
      .sources = everyone,
      .destinations = everyone,
  };
  if (spec_.kind == OpKind::kAllReduce) return piece;

  const int owner = shape.OwnerOf(piece.elements.begin);
  piece.elements = piece.elements.Intersect(shape.ChunkOf(owner));
  Ranks& narrowed = spec_.kind == OpKind::kReduceScatter ? piece.destinations : piece.sources;
  narrowed = {static_cast<uint32_t>(owner), 1};
  return piece;
}

}  // namespace gradbus::plan
