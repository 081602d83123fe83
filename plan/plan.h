// Cuts an operation into pieces. It is pure arithmetic, and touches no memory, thread or socket.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/operation.h"
#include "base/steps.h"
#include "plan/request.h"

namespace gradbus::plan {

// The bytes that an operation may read and write and still leave its results in the cache.
inline constexpr uint64_t kCachedTraffic = 32 << 20;

// An arithmetic sequence of ranks: `count` of them, starting at `first` and `stride` apart.
struct Ranks {
  struct Iterator {
    int operator*() const { return static_cast<int>(rank); }
    void operator++() { rank += stride; }
    bool operator==(const Iterator&) const = default;

    uint32_t rank;
    uint32_t stride;
  };

  Iterator begin() const { return {first, stride}; }
  Iterator end() const { return {first + (count * stride), stride}; }
  bool Holds(uint32_t rank) const {
    return rank >= first && (rank - first) % stride == 0 && (rank - first) / stride < count;
  }
  auto operator<=>(const Ranks&) const = default;

  uint32_t first = 0;
  uint32_t count = 0;
  uint32_t stride = 1;
};

// Consecutive elements of one tensor.
struct TensorRange {
  uint32_t tensor = 0;
  Range elements;         // In the full tensor.
  uint64_t position = 0;  // The first element's index in all the full tensors laid end to end.
};

// A range of elements that all have the same sources, accumulators and destinations.
struct Piece {
  TensorRange range;
  Ranks sources;
  Ranks accumulators;
  Ranks destinations;  // Empty if the operation only accumulates.
  // Whether the result counts in the statistics. Where several shard groups gather the same
  // elements, only the first one's counts.
  bool measured = true;
};

// One of the three buffers that a rank can pass for a tensor.
enum class Side : uint8_t { kInput, kAccumulator, kOutput };

class Plan {
 public:
  // Plans a checked operation, reusing this object's storage. Borrows `shapes`.
  void Reset(const OpSpec& spec, std::span<const TensorShape> shapes, int world_size,
             StagingGeometry staging);

  // Makes room for that many tensors, so that Reset() allocates nothing.
  void Reserve(size_t tensors) { starts_.reserve(tensors + 1); }

  const OpSpec& spec() const { return spec_; }
  uint32_t world_size() const { return world_size_; }
  // Returns the number of ranks among which the first tensor's chunks are divided.
  uint32_t shard_size() const {
    return shapes_.empty() || shapes_[0].shard_size == 0 ? world_size_ : shapes_[0].shard_size;
  }
  // Whether the chunks of any tensor repeat.
  bool HasReplicas() const {
    return std::ranges::any_of(shapes_, [this](const TensorShape& shape) {
      return shape.shard_size != 0 && shape.shard_size != world_size_;
    });
  }
  const Steps& steps() const { return steps_; }
  uint64_t total_elements() const { return starts_.back(); }
  // Estimates the bytes that are read and written for that many elements.
  double TrafficOf(uint64_t elements) const;
  // Whether it moves so much that little of its results stays in the last-level cache.
  bool OutgrowsCache() const { return TrafficOf(total_elements()) > kCachedTraffic; }

  // Returns the longest piece at the front of the non-empty `positions`.
  Piece FirstPiece(Range positions) const;
  // Calls `visit` with each piece of `positions`, in order.
  template <class Visitor>
  void ForEachPiece(Range positions, Visitor visit) const {
    while (!positions.empty()) {
      Piece piece = FirstPiece(positions);
      do {
        visit(std::as_const(piece));
      } while (MoveToNextShardGroup(piece));
      positions.begin += piece.range.elements.size();
    }
  }

  // Returns the address of the range's first element in one side of `rank`, whose request is given.
  // If that side is staged, the address is in the slot of `step`, which must contain the range.
  std::byte* Find(const Request& request, int rank, Side side, const TensorRange& range,
                  uint64_t step = 0) const {
    const TensorMemory& memory = request.memory[range.tensor];
    const TensorShape& shape = shapes_[range.tensor];
    const auto offset = [&](Range held, DataType type) {
      return (range.elements.begin - held.begin) * SizeOf(type);
    };
    if (side == Side::kInput) {
      return memory.input != nullptr
                 ? memory.input + offset(InputRange(spec_, shape, rank), spec_.input_type)
                 : request.staging + steps_.InputOffset(step, range.position);
    }
    if (side == Side::kOutput) {
      return memory.output != nullptr
                 ? memory.output + offset(OutputRange(spec_, shape, rank), spec_.output_type)
                 : request.staging + steps_.OutputOffset(step, range.position);
    }
    return memory.accumulator != nullptr
               ? memory.accumulator +
                     offset(AccumulatorRange(spec_, shape, rank), spec_.reduce_type)
               : request.staging + steps_.AccumulatorOffset(step, range.position);
  }

 private:
  bool MoveToNextShardGroup(Piece& piece) const;

  OpSpec spec_;
  std::span<const TensorShape> shapes_;
  uint32_t world_size_ = 0;
  Steps steps_;
  std::vector<uint64_t> starts_;  // Each tensor's first position, then the total.
};

}  // namespace gradbus::plan
