// The numerics of docs/reference.md, written out slowly and sharing no arithmetic with the engine.
// It rounds with the C library on doubles where the engine works on bits.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "base/operation.h"

namespace gradbus::test {

using Bytes = std::vector<std::byte>;
using Random = std::mt19937_64;

inline constexpr std::array kFloatTypes = {DataType::kFloat32, DataType::kBFloat16,
                                           DataType::kFloat16, DataType::kFloat64};
inline constexpr std::array kIntegerTypes = {DataType::kInt8,   DataType::kUint8, DataType::kInt16,
                                             DataType::kUint16, DataType::kInt32, DataType::kUint32,
                                             DataType::kInt64,  DataType::kUint64};

// From 0 to `most`.
inline uint64_t Draw(Random& random, uint64_t most) { return random() % (most + 1); }

// Every input, reduce and output type that may go together, with every reduction.
std::vector<OpSpec> EveryReduction();

// Some arrays are tame. Others hold zeros, subnormals, ties, huge values, infinities and NaNs.
Bytes RandomElements(DataType type, size_t count, Random& random);

Bytes Encode(DataType type, std::span<const double> values);

struct Expected {
  Bytes result;
  OpStats stats;
};

// `sources` are in rank order, from `first_rank`. `nodes` has each one's, unless all share one.
Expected Reference(const OpSpec& spec, std::span<const Bytes> sources, int first_rank = 0,
                   std::span<const int> nodes = {});

// Returns what the accumulator `held` holds once `sources` are added to it.
Bytes Accumulated(const OpSpec& spec, const Bytes& held, std::span<const Bytes> sources,
                  std::span<const int> nodes);

// Sums of squares may differ by the order of their additions, and by nothing else.
bool SameSumOfSquares(double actual, double expected, size_t count);

}  // namespace gradbus::test
