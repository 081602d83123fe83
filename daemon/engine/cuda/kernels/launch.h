// What the host hands a kernel, and what it gets back. Both compilers read this file.
#pragma once

#include <array>
#include <cstdint>

#include "base/types.h"

namespace gradbus::engine::cuda {

inline constexpr uint32_t kBlockThreads = 256;
// Kernels are compiled so that this many blocks fit on a multiprocessor at once.
inline constexpr uint32_t kBlocksPerMultiprocessor = 2;
// One piece's addresses must fit in a launch, with either of these limits.
inline constexpr uint32_t kMaxRanksPerClique = 128;
inline constexpr uint32_t kMaxKernelSources = 256;

// What happens to each element. docs/reference.md has the rules.
struct Arithmetic {
  DataType input_type = DataType::kFloat32;
  DataType reduce_type = DataType::kFloat32;
  DataType accumulator_type = DataType::kFloat32;
  DataType output_type = DataType::kFloat32;
  Reduction reduction = Reduction::kSum;
  double factor = 1;  // Multiplies a floating-point result.
  // The results are partial sums, whose sum of squares tells whether adding them could overflow. It
  // therefore leaves out those that have a term that is not finite.
  bool makes_partials = false;
};

// The statistics of some threads' elements.
struct KernelStats {
  double sum_of_squares = 0;
  uint64_t nonfinite_count = 0;
  uint64_t nonfinite_low = 0;  // A bit for each of sources 0 to 63 that held a non-finite value.
  uint64_t nonfinite_high = 0;

  constexpr void Blame(uint32_t source) {
    nonfinite_low |= source < 64 ? uint64_t{1} << source : 0;
    nonfinite_high |= source < 64 ? 0 : uint64_t{1} << (source % 64);
  }
  constexpr bool Blames(uint32_t source) const {
    return (((source < 64 ? nonfinite_low : nonfinite_high) >> (source % 64)) & 1) != 0;
  }
  constexpr KernelStats& operator+=(const KernelStats& other) {
    sum_of_squares += other.sum_of_squares;
    nonfinite_count += other.nonfinite_count;
    nonfinite_low |= other.nonfinite_low;
    nonfinite_high |= other.nonfinite_high;
    return *this;
  }
};

// How many addresses of each kind a piece has. With accumulators, the sources fall into that
// many equal runs. Each run is added to its accumulator, and the result is the accumulators' sum.
struct OperandCounts {
  uint32_t sources = 0;
  uint32_t accumulators = 0;
  uint32_t destinations = 0;

  constexpr uint32_t addresses() const { return sources + accumulators + destinations; }
  bool operator==(const OperandCounts&) const = default;
};

// A piece is a run of elements that is contiguous at each of its addresses. These are its words.
enum PieceWord : uint32_t {
  kEndTile,      // The tiles of this piece and of those before it.
  kCount,        // Elements.
  kFirstSource,  // The number under which its first source is blamed.
  kFlags,
  kAddresses,  // Sources, accumulators, destinations.
};
inline constexpr uint64_t kMeasured = 1;  // Its result counts towards the stats.
inline constexpr uint64_t kAligned = 2;   // Every address is a multiple of kVectorBytes.
inline constexpr uint32_t kVectorBytes = 16;

// A kernel's one parameter. The list of pieces travels in it, so a launch needs no copy before
// it and no memory that would have to outlive it. Blocks take the tiles in turn.
struct Launch {
  Arithmetic arithmetic;
  OperandCounts operands;
  uint32_t pieces = 0;
  uint64_t tiles = 0;
  uint64_t block_stats = 0;  // The address of one KernelStats for each block.
  uint32_t kept_stats = 0;   // This many of them hold an earlier launch's, which are added to.
  std::array<uint64_t, 502> words;

  constexpr uint32_t stride() const { return kAddresses + operands.addresses(); }
};
static_assert(sizeof(Launch) <= 4096, "every driver takes parameters of this size");
static_assert(kAddresses + (3 * kMaxRanksPerClique) <= Launch{}.words.size());
static_assert(kAddresses + kMaxKernelSources + kMaxRanksPerClique <= Launch{}.words.size());

}  // namespace gradbus::engine::cuda
