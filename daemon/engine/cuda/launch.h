// What the host hands a kernel, and what it gets back. Both compilers read this file.
#pragma once

#include <array>
#include <cstdint>

#include "base/types.h"

namespace gradbus::engine::cuda {

inline constexpr uint32_t kBlockThreads = 256;
// Kernels are compiled so that this many blocks fit on a multiprocessor at once.
inline constexpr uint32_t kBlocksPerMultiprocessor = 2;
// One segment's addresses must fit in a launch.
inline constexpr uint32_t kMaxRanksPerGpu = 128;

// What happens to each element. docs/numerics.md has the rules.
struct Arithmetic {
  DataType input_type = DataType::kFloat32;
  DataType reduce_type = DataType::kFloat32;  // Also the accumulators'.
  DataType output_type = DataType::kFloat32;
  Reduction reduction = Reduction::kSum;
  double factor = 1;      // Multiplies a floating-point result.
  uint32_t divisor = 1;   // Divides an integer one.
  bool verbatim = false;  // Delivers the first source's bits, so that NaN payloads survive.
};

// What some threads saw.
struct Tally {
  double sum_of_squares = 0;
  uint64_t nonfinite_count = 0;
  uint64_t nonfinite_low = 0;  // A bit for each of sources 0 to 63 that held a non-finite value.
  uint64_t nonfinite_high = 0;

  constexpr void Blame(uint32_t source) {
    nonfinite_low |= source < 64 ? uint64_t{1} << source : 0;
    nonfinite_high |= source < 64 ? 0 : uint64_t{1} << (source - 64);
  }
  constexpr bool Blames(uint32_t source) const {
    return (((source < 64 ? nonfinite_low : nonfinite_high) >> (source % 64)) & 1) != 0;
  }
  constexpr Tally& operator+=(const Tally& other) {
    sum_of_squares += other.sum_of_squares;
    nonfinite_count += other.nonfinite_count;
    nonfinite_low |= other.nonfinite_low;
    nonfinite_high |= other.nonfinite_high;
    return *this;
  }
};

// How many addresses of each kind a segment has. With accumulators, the sources fall into that
// many equal runs. Each run is added to its accumulator, and the result is the accumulators' sum.
struct Fan {
  uint32_t sources = 0;
  uint32_t accumulators = 0;
  uint32_t destinations = 0;

  constexpr uint32_t addresses() const { return sources + accumulators + destinations; }
  bool operator==(const Fan&) const = default;
};

// A segment is a run of elements that is contiguous at each of its addresses. These are its words.
enum SegmentWord : uint32_t {
  kEndTile,      // The tiles of this segment and of those before it.
  kCount,        // Elements.
  kFirstSource,  // The number under which its first source is blamed.
  kFlags,
  kAddresses,  // Sources, accumulators, destinations.
};
inline constexpr uint64_t kMeasured = 1;  // Its result counts towards the tally.
inline constexpr uint64_t kAligned = 2;   // Every address is a multiple of kVectorBytes.
inline constexpr uint32_t kVectorBytes = 16;

// A kernel's one parameter. The list of segments travels in it, so a launch needs no copy before
// it and no memory that would have to outlive it. Blocks take the tiles in turn.
struct Launch {
  Arithmetic arithmetic;
  Fan fan;
  uint32_t segments = 0;
  uint64_t tiles = 0;
  uint64_t tallies = 0;       // The address of one Tally for each block.
  uint32_t kept_tallies = 0;  // So many hold an earlier launch's, to add to.
  std::array<uint64_t, 502> words;

  constexpr uint32_t stride() const { return kAddresses + fan.addresses(); }
};
static_assert(sizeof(Launch) <= 4096, "every driver takes parameters of this size");
static_assert(kAddresses + (3 * kMaxRanksPerGpu) <= Launch{}.words.size());

}  // namespace gradbus::engine::cuda
