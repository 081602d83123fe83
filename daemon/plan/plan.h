// Turns an operation into pieces of work. It is pure arithmetic: no memory, threads or I/O.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/operation.h"
#include "base/steps.h"

namespace gradbus::plan {

// Consecutive elements of one tensor that come from the same ranks and go to the same ranks.
struct Piece {
  uint32_t tensor = 0;
  Range elements;         // In the full tensor.
  uint64_t position = 0;  // Of the first element, in the full tensors laid end to end.
  Range sources;          // Ranks.
  Range destinations;     // Ranks.

  bool operator==(const Piece&) const = default;
};

class Plan {
 public:
  // Plans a checked operation, reusing this object's storage. Borrows `shapes`.
  void Reset(const OpSpec& spec, std::span<const TensorShape> shapes, int world_size,
             StagingGeometry staging);

  const OpSpec& spec() const { return spec_; }
  const Steps& steps() const { return steps_; }
  uint64_t total_elements() const { return starts_.back(); }

  // The longest piece that begins at `positions.begin` and stays within the non-empty `positions`.
  Piece FirstPiece(Range positions) const;

 private:
  OpSpec spec_;
  std::span<const TensorShape> shapes_;
  uint64_t world_size_ = 0;
  Steps steps_;
  std::vector<uint64_t> starts_;  // Each tensor's first position, then the total.
};

}  // namespace gradbus::plan
