// The numerics of docs/reference.md, one element at a time. It has no branches that a compiler
// cannot turn into selects, so loops over it vectorize.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/types.h"

namespace gradbus {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// An 8-bit float with a sign, and that many bits of mantissa. With 3 it has no infinities.
template <uint32_t MantissaBits>
struct Float8 {
  static constexpr uint32_t kShift = 23 - MantissaBits;  // From its mantissa to a float's.
  static constexpr uint32_t kBias = (1U << (6 - MantissaBits)) - 1;
  static constexpr bool kHasInfinity = MantissaBits == 2;
  static constexpr uint32_t kNan = 0x7F;
  static constexpr uint32_t kOverflow = kHasInfinity ? 0x7C : 0x7E;  // Infinity, or the largest.

  uint8_t bits;
};
using Float8E4M3 = Float8<3>;
using Float8E5M2 = Float8<2>;

// Calls `visit` with a value of the C++ type that stores `type`, which must be a floating one. A
// float8 type counts as float32 here, which is what it is reduced in.
template <class Visitor>
constexpr void VisitFloat(DataType type, Visitor visit) {
  switch (type) {
    case DataType::kBFloat16:
      return visit(BFloat16{});
    case DataType::kFloat16:
      return visit(Float16{});
    case DataType::kFloat64:
      return visit(double{});
    default:
      return visit(float{});
  }
}

// The same for float8 types, and for float32, in which their partial sums are kept.
template <class Visitor>
constexpr void VisitFloat8(DataType type, Visitor visit) {
  if (type == DataType::kFloat8E4M3) return visit(Float8E4M3{});
  if (type == DataType::kFloat8E5M2) return visit(Float8E5M2{});
  visit(float{});
}

// The same for integer types.
template <class Visitor>
constexpr void VisitInteger(DataType type, Visitor visit) {
  switch (type) {
    case DataType::kInt8:
      return visit(int8_t{});
    case DataType::kUint8:
      return visit(uint8_t{});
    case DataType::kInt16:
      return visit(int16_t{});
    case DataType::kUint16:
      return visit(uint16_t{});
    case DataType::kInt32:
      return visit(int32_t{});
    case DataType::kUint32:
      return visit(uint32_t{});
    case DataType::kInt64:
      return visit(int64_t{});
    default:
      return visit(uint64_t{});
  }
}

// Widening is exact.
constexpr float Widen(float value) { return value; }
constexpr double Widen(double value) { return value; }
constexpr float Widen(BFloat16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }
constexpr float Widen(Float16 value) {
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t magnitude = (value.bits & 0x7FFFU) << 13;
  // The product moves the exponent from one bias to the other, and normalizes subnormals.
  const auto finite = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112F);
  return std::bit_cast<float>(sign | finite | (magnitude >= 0x0F800000U ? 0x7F800000U : 0U));
}

template <uint32_t MantissaBits>
constexpr float Widen(Float8<MantissaBits> value) {
  using T = Float8<MantissaBits>;
  constexpr auto kRebias = std::bit_cast<float>((254U - T::kBias) << 23);
  const uint32_t sign = (value.bits & 0x80U) << 24;
  const uint32_t magnitude = value.bits & 0x7FU;
  const auto finite =
      std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude << T::kShift) * kRebias);
  const bool special = magnitude >= (T::kHasInfinity ? T::kOverflow : T::kNan);
  return std::bit_cast<float>(sign | finite | (special ? 0x7F800000U : 0U));
}

template <class T>
constexpr bool IsFinite(T value) {
  return (value < 0 ? -value : value) <= std::numeric_limits<T>::max();
}

// Rounds towards zero and sets the last bit if anything was lost. Rounding the outcome to 16 bits
// then gives what rounding `value` directly would; rounding to nearest twice would not.
constexpr float RoundToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  const bool overshot = value < 0 ? nearest < value : nearest > value;
  const uint32_t truncated = std::bit_cast<uint32_t>(nearest) - (overshot ? 1 : 0);
  return std::bit_cast<float>(truncated | (nearest != value ? 1U : 0U));
}

// Rounds a value that is no NaN. A type without infinities saturates, as it does in PyTorch.
template <class T>
constexpr uint32_t RoundToFloat8(float value) {
  constexpr uint32_t kRebias = (127U - T::kBias) << 23;
  // Floats near this one are as far apart as the type's subnormals.
  constexpr uint32_t kSubnormalBase = kRebias + ((T::kShift + 1) << 23);
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  const uint32_t half = (1U << (T::kShift - 1)) - 1 + ((magnitude >> T::kShift) & 1);
  const uint32_t normal = (magnitude - kRebias + half) >> T::kShift;
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) +
                                                     std::bit_cast<float>(kSubnormalBase)) -
                             kSubnormalBase;
  const uint32_t rounded = magnitude < kRebias + (1U << 23) ? subnormal : normal;
  return ((bits >> 24) & 0x80U) | (rounded < T::kOverflow ? rounded : T::kOverflow);
}

// Rounds to nearest, ties to even. Every NaN becomes the positive quiet one, because processors
// differ in which payload they pass on.
template <class To, class From>
constexpr To Narrow(From value) {
  const bool nan = value != value;  // NOLINT(misc-redundant-expression)
  if constexpr (std::is_floating_point_v<To>) {
    return nan ? std::numeric_limits<To>::quiet_NaN() : static_cast<To>(value);
  } else if constexpr (std::is_same_v<From, double>) {
    return Narrow<To>(RoundToOdd(value));
  } else if constexpr (sizeof(To) == 1) {
    return {static_cast<uint8_t>(nan ? To::kNan : RoundToFloat8<To>(value))};
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return {static_cast<uint16_t>(nan ? 0x7FC0U : (bits + 0x7FFFU + ((bits >> 16) & 1)) >> 16)};
  } else {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7FFFFFFFU;
    const uint32_t normal = (magnitude - 0x38000000U + 0xFFFU + ((magnitude >> 13) & 1)) >> 13;
    // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so the adder does the rounding.
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
    const uint32_t finite = magnitude < 0x38800000U ? subnormal : normal;
    const uint32_t rounded = magnitude >= 0x477FF000U ? 0x7C00U : finite;
    return {static_cast<uint16_t>(nan ? 0x7E00U : ((bits >> 16) & 0x8000U) | rounded)};
  }
}

// Folds the next rank's value into those of the ranks before it. Integers wrap. Among equal
// values, such as the two zeros, min and max keep the earlier; a NaN wins over everything.
template <Reduction Op, class T>
constexpr T Combine(T so_far, T next) {
  if constexpr (Op == Reduction::kMin) {
    return next < so_far || next != next ? next : so_far;  // NOLINT(misc-redundant-expression)
  } else if constexpr (Op == Reduction::kMax) {
    return next > so_far || next != next ? next : so_far;  // NOLINT(misc-redundant-expression)
  } else if constexpr (Op == Reduction::kAnd) {
    return so_far & next;
  } else if constexpr (Op == Reduction::kOr) {
    return so_far | next;
  } else if constexpr (Op == Reduction::kXor) {
    return so_far ^ next;
  } else if constexpr (std::is_integral_v<T>) {
    // A narrower type would be promoted to int, which may not overflow.
    using Unsigned = std::common_type_t<std::make_unsigned_t<T>, unsigned>;
    const auto a = static_cast<Unsigned>(static_cast<std::make_unsigned_t<T>>(so_far));
    const auto b = static_cast<Unsigned>(static_cast<std::make_unsigned_t<T>>(next));
    return static_cast<T>(Op == Reduction::kProduct ? a * b : a + b);
  } else {
    return Op == Reduction::kProduct ? so_far * next : so_far + next;
  }
}

template <Reduction Op>
using ReductionTag = std::integral_constant<Reduction, Op>;

// Calls `visit` with the tag of what Combine() does for `reduction` of T.
template <class T, class Visitor>
constexpr void VisitReduction(Reduction reduction, Visitor visit) {
  if (reduction == Reduction::kMin) return visit(ReductionTag<Reduction::kMin>{});
  if (reduction == Reduction::kMax) return visit(ReductionTag<Reduction::kMax>{});
  if (reduction == Reduction::kProduct) return visit(ReductionTag<Reduction::kProduct>{});
  if constexpr (std::is_integral_v<T>) {
    if (reduction == Reduction::kAnd) return visit(ReductionTag<Reduction::kAnd>{});
    if (reduction == Reduction::kOr) return visit(ReductionTag<Reduction::kOr>{});
    if (reduction == Reduction::kXor) return visit(ReductionTag<Reduction::kXor>{});
  }
  visit(ReductionTag<Reduction::kSum>{});
}

// A floating-point sum that is not finite is added again from terms that are divided by this. No
// group has more ranks, so that sum cannot overflow.
inline constexpr int kHeadroom = 16384;

template <class T>
constexpr T ScaleDown(T value) {
  return value * (T{1} / kHeadroom);
}

// Returns `factor` times the sum of `terms` values, given the sum of those values scaled down.
template <class T>
constexpr T ScaleUp(T scaled_sum, double factor, uint32_t terms) {
  constexpr T kLargest = std::numeric_limits<T>::max();
  const T result = scaled_sum * static_cast<T>(factor) * kHeadroom;
  // An average is no larger than its terms, so only the rounding of the factor can overflow it.
  const bool averages = (factor < 0 ? -factor : factor) * terms <= 1;
  if (IsFinite(result) || !IsFinite(scaled_sum) || !averages) return result;
  return result < 0 ? -kLargest : kLargest;
}

// Returns what an accumulator holds once `sum` is added. `scaled_sum` is that sum scaled down.
template <class T>
constexpr T Accumulated(T held, T sum, T scaled_sum) {
  return IsFinite(held + sum) ? held + sum : (ScaleDown(held) + scaled_sum) * kHeadroom;
}

// The sum of up to kHeadroom integers of type T, which never wraps. It is 65536 * high + low.
template <class T>
struct ExactSum {
  using High = std::common_type_t<T, int>;
  using Low = uint16_t;

  constexpr void Add(T value) {
    const High wide = value;  // NOLINT(bugprone-signed-char-misuse): it is a number.
    high += wide >> 16;
    low += static_cast<Low>(wide);
  }
  // Returns the same sum in a form whose `high` fits in T, and whose `low` fits in Low.
  constexpr ExactSum Carried() const { return {high + static_cast<High>(low >> 16), low & 0xFFFF}; }

  // Truncates towards zero. The number of terms need not fit in T.
  constexpr T Average(uint32_t terms) const {
    const auto divisor = static_cast<High>(terms);
    High quotient = high / divisor;
    if constexpr (std::is_signed_v<High>) quotient -= quotient * divisor > high ? 1 : 0;
    const uint32_t rest = (static_cast<uint32_t>(high - (quotient * divisor)) << 16) + low;
    High average = (quotient * 65536) + static_cast<High>(rest / terms);
    // So far it has rounded down.
    if constexpr (std::is_signed_v<High>) average += average < 0 && rest % terms != 0 ? 1 : 0;
    return static_cast<T>(average);
  }

  High high = 0;
  uint32_t low = 0;
};

}  // namespace gradbus
