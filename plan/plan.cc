#include "plan/plan.h"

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

double Plan::TrafficOf(uint64_t elements) const {
  // Setting up a tensor takes about as long as streaming this much.
  constexpr double kTensorBytes = 512;
  const double tensors = static_cast<double>(elements) / total_elements() * shapes_.size();
  const double element_bytes = SizeOf(spec_.input_type) + SizeOf(spec_.output_type) +
                               (spec_.schedule.accumulates ? 2 * SizeOf(spec_.reduce_type) : 0);
  const uint32_t ranks = spec_.kind == OpKind::kScatter ? 1 : world_size_;
  return ranks * ((elements * element_bytes) + (tensors * kTensorBytes));
}

Piece Plan::FirstPiece(Range positions) const {
  // Taking the last tensor that starts here or earlier skips the empty tensors.
  const auto start = std::ranges::upper_bound(starts_, positions.begin) - 1;
  const auto tensor = static_cast<uint32_t>(start - starts_.begin());
  const TensorShape& shape = shapes_[tensor];
  const Ranks everyone = {0, world_size_};
  Piece piece = {
      .range = {tensor,
                {positions.begin - *start, std::min(shape.count, positions.end - *start)},
                positions.begin},
      .sources = everyone,
      .accumulators = {},
      .destinations = everyone,
  };
  if (spec_.kind == OpKind::kAllReduce) return piece;

  const int owner = shape.OwnerOf(piece.range.elements.begin);
  piece.range.elements = piece.range.elements.Intersect(shape.ChunkOf(owner));
  const uint32_t shard_size = shape.shard_size != 0 ? shape.shard_size : world_size_;
  const Ranks replicas = {static_cast<uint32_t>(owner), world_size_ / shard_size, shard_size};
  if (spec_.kind == OpKind::kScatter) {
    piece.sources = {shape.source, 1};
    piece.destinations = {replicas.first, 1};
    return piece;
  }
  if (!IsReducing(spec_.kind)) {
    piece.sources = {replicas.first, 1};
    piece.destinations = {0, shard_size};
    return piece;
  }
  // One piece covers both the reduce-scatter in each shard group and the all-reduce of the
  // replicas.
  piece.destinations = replicas;
  if (spec_.schedule.accumulates)
    piece.accumulators = spec_.schedule.level == 1 ? everyone : replicas;
  if (spec_.kind == OpKind::kGradient && !spec_.schedule.syncs) piece.destinations = {};
  return piece;
}

bool Plan::MoveToNextShardGroup(Piece& piece) const {
  if (spec_.kind != OpKind::kAllGather) return false;
  piece.sources.first += piece.destinations.count;
  piece.destinations.first += piece.destinations.count;
  piece.measured = false;
  return piece.destinations.first < world_size_;
}

}  // namespace gradbus::plan
