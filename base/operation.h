// What an operation is, apart from where its memory lies. Ranks must agree on all of it.
//
// Every operation walks over "full" tensors. A full tensor is cut into chunks, each owned by one
// rank, and the kinds differ only in who holds the whole and who holds a chunk:
//
//                    input        output
//   all-reduce       whole        whole
//   reduce-scatter   whole        own chunk
//   all-gather       own chunk    whole
//   broadcast        own chunk    whole       (one chunk, owned by the root)
//   scatter          whole        own chunk   (only the tensor's source has an input)
//   gradient         whole        own chunk   (its accumulator is whole only at level 1)
//
// With a shard size S, the chunks repeat: rank r owns chunk r % S, as do its replicas.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "base/ranks.h"
#include "base/types.h"

namespace gradbus {

// The half-open range [begin, end).
struct Range {
  uint64_t begin = 0;
  uint64_t end = 0;

  uint64_t size() const { return end - begin; }
  bool empty() const { return begin == end; }
  bool Holds(uint64_t value) const { return begin <= value && value < end; }
  Range Intersect(Range other) const {
    const uint64_t low = std::max(begin, other.begin);
    return {low, std::max(low, std::min(end, other.end))};
  }
  bool operator==(const Range&) const = default;
};

// What a gradient reduction does this step. All zero for the other kinds.
struct Schedule {
  uint8_t level = 0;  // 1 to 3.
  uint8_t accumulates = 0;
  uint8_t syncs = 0;
  uint8_t reserved = 0;

  bool operator==(const Schedule&) const = default;
};

struct OpSpec {
  OpKind kind = OpKind::kBarrier;
  Reduction reduction = Reduction::kSum;
  DataType input_type = DataType::kFloat32;
  DataType reduce_type = DataType::kFloat32;  // Inputs are rounded to this first.
  DataType output_type = DataType::kFloat32;
  Schedule schedule{};
  double scale = 1;

  bool operator==(const OpSpec&) const = default;
};

struct TensorShape {
  uint64_t count = 0;       // Elements of the full tensor.
  uint64_t chunk = 0;       // Elements to a chunk; 0 in an all-reduce. The last may be short.
  uint32_t first_rank = 0;  // The owner of the first chunk. Later ranks own the following ones.
  uint32_t shard_size = 0;  // 0 if the chunks do not repeat; never so in a gradient reduction.
  uint32_t source = 0;      // Of a scatter.
  // If a CUDA graph replays the operation, it says where in the program that was captured. Only the
  // first tensor has it.
  uint32_t capture = 0;

  Range ChunkOf(int rank) const {
    if (shard_size != 0) rank %= static_cast<int>(shard_size);
    if (std::cmp_less(rank, first_rank)) return {};
    const uint64_t begin = std::min(count, (rank - first_rank) * chunk);
    return {begin, std::min(count, begin + chunk)};
  }
  int OwnerOf(uint64_t element) const { return static_cast<int>(first_rank + (element / chunk)); }
  bool operator==(const TensorShape&) const = default;
};

// The elements of the full tensor that `rank` hands in, accumulates, and gets back.
inline Range InputRange(const OpSpec& spec, const TensorShape& shape, int rank) {
  if (spec.kind == OpKind::kScatter)
    return {0, std::cmp_equal(rank, shape.source) ? shape.count : 0};
  return IsReducing(spec.kind) ? Range{0, shape.count} : shape.ChunkOf(rank);
}
inline Range AccumulatorRange(const OpSpec& spec, const TensorShape& shape, int rank) {
  if (!spec.schedule.accumulates) return {};
  return spec.schedule.level == 1 ? Range{0, shape.count} : shape.ChunkOf(rank);
}
inline Range OutputRange(const OpSpec& spec, const TensorShape& shape, int rank) {
  if (spec.kind == OpKind::kGradient) return spec.schedule.syncs ? shape.ChunkOf(rank) : Range{};
  const bool scatters = spec.kind == OpKind::kReduceScatter || spec.kind == OpKind::kScatter;
  return scatters ? shape.ChunkOf(rank) : Range{0, shape.count};
}

inline constexpr int kAnySource = -1;

// One rank's side of a message.
struct Envelope {
  uint64_t bytes() const { return count * SizeOf(type); }

  OpKind kind = OpKind::kSend;
  DataType type = DataType::kFloat32;
  int32_t peer = 0;  // That of a receive may be kAnySource.
  int32_t tag = 0;
  uint64_t count = 0;
};

// What an engine has seen of an operation's inputs and result.
struct OpStats {
  double sum_of_squares = 0;
  uint64_t nonfinite_count = 0;
  LocalRankSet nonfinite_ranks;  // Who handed in a NaN or an infinity.

  OpStats& operator+=(const OpStats& other) {
    sum_of_squares += other.sum_of_squares;
    nonfinite_count += other.nonfinite_count;
    nonfinite_ranks |= other.nonfinite_ranks;
    return *this;
  }
};

// What an operation reports about its full result. Every rank gets the same.
struct OpResult {
  double sum_of_squares = 0;
  uint64_t nonfinite_count = 0;
  RankList nonfinite_ranks;
};

// These throw unless the operation is one that gradbus can run. The client calls them to refuse
// early; the daemon calls them again because it trusts no client.
void CheckSpec(const OpSpec& spec);
void CheckEnvelope(const Envelope& envelope, int world_size);
void CheckTensorCount(OpKind kind, uint64_t tensor_count);
// Returns the number of elements in all the full tensors.
uint64_t CheckShapes(OpKind kind, std::span<const TensorShape> shapes, int world_size);

}  // namespace gradbus
