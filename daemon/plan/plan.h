// Turns an operation into pieces of work. It is pure arithmetic: no memory, threads or I/O.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/operation.h"
#include "base/rank_endpoint.h"
#include "base/steps.h"

namespace gradbus::plan {

// `count` ranks, from `first`, `stride` apart.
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
  bool operator==(const Ranks&) const = default;

  uint32_t first = 0;
  uint32_t count = 0;
  uint32_t stride = 1;
};

// Consecutive elements of one tensor that come from the same ranks and go to the same ranks.
// Accumulators make it two stages: each adds up its equal run of the sources, and the result is
// their sum.
struct Piece {
  Ranks SourcesOf(uint32_t accumulator) const {
    const uint32_t run = sources.count / accumulators.count;
    return {sources.first + (accumulator * run), run};
  }

  uint32_t tensor = 0;
  Range elements;         // In the full tensor.
  uint64_t position = 0;  // Of the first element, in the full tensors laid end to end.
  Ranks sources;
  Ranks accumulators;
  Ranks destinations;    // None in a step without sync.
  bool measured = true;  // Of the shard groups that each gather the same elements, the first is.
};

enum class Side : uint8_t { kInput, kAccumulator, kOutput };

class Plan {
 public:
  // Plans a checked operation, reusing this object's storage. Borrows `shapes`.
  void Reset(const OpSpec& spec, std::span<const TensorShape> shapes, int world_size,
             StagingGeometry staging);

  const OpSpec& spec() const { return spec_; }
  uint32_t world_size() const { return world_size_; }
  const Steps& steps() const { return steps_; }
  uint64_t total_elements() const { return starts_.back(); }
  // Roughly the bytes that the work on so many elements reads and writes.
  double TrafficOf(uint64_t elements) const;

  // Calls `visit` with each piece of `positions`, in order.
  template <class Visitor>
  void ForEachPiece(Range positions, Visitor visit) const {
    while (!positions.empty()) {
      Piece piece = FirstPiece(positions);
      do {
        visit(std::as_const(piece));
      } while (MoveToNextShardGroup(piece));
      positions.begin += piece.elements.size();
    }
  }

  // How far into `rank`'s own side of the piece's tensor the piece begins, in bytes.
  uint64_t InputOffset(const Piece& piece, int rank) const {
    const Range held = InputRange(spec_, shapes_[piece.tensor], rank);
    return (piece.elements.begin - held.begin) * SizeOf(spec_.input_type);
  }
  uint64_t AccumulatorOffset(const Piece& piece, int rank) const {
    const Range held = AccumulatorRange(spec_, shapes_[piece.tensor], rank);
    return (piece.elements.begin - held.begin) * SizeOf(spec_.reduce_type);
  }
  uint64_t OutputOffset(const Piece& piece, int rank) const {
    const Range held = OutputRange(spec_, shapes_[piece.tensor], rank);
    return (piece.elements.begin - held.begin) * SizeOf(spec_.output_type);
  }

  // Where that lies in host memory, staged or not. The piece is of `step`, and `request` is the
  // rank's.
  std::byte* Find(const Request& request, int rank, Side side, const Piece& piece,
                  uint64_t step) const {
    const TensorMemory& memory = request.memory[piece.tensor];
    if (side == Side::kInput) {
      return memory.input != nullptr ? memory.input + InputOffset(piece, rank)
                                     : request.staging + steps_.InputOffset(step, piece.position);
    }
    if (side == Side::kOutput) {
      return memory.output != nullptr ? memory.output + OutputOffset(piece, rank)
                                      : request.staging + steps_.OutputOffset(step, piece.position);
    }
    return memory.accumulator != nullptr
               ? memory.accumulator + AccumulatorOffset(piece, rank)
               : request.staging + steps_.AccumulatorOffset(step, piece.position);
  }

 private:
  // The longest piece that begins at `positions.begin` and stays within the non-empty `positions`.
  Piece FirstPiece(Range positions) const;
  bool MoveToNextShardGroup(Piece& piece) const;

  OpSpec spec_;
  std::span<const TensorShape> shapes_;
  uint32_t world_size_ = 0;
  Steps steps_;
  std::vector<uint64_t> starts_;  // Each tensor's first position, then the total.
};

}  // namespace gradbus::plan
