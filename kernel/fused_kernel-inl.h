// The kernel for what gradients nearly always are: finite float32, bfloat16 or float16, summed in
// float32. Values go from the sources to the destinations without leaving the registers.

// Highway includes this file once for each instruction set.
#if defined(GRADBUS_FUSED_KERNEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADBUS_FUSED_KERNEL_INL_H_
#undef GRADBUS_FUSED_KERNEL_INL_H_
#else
#define GRADBUS_FUSED_KERNEL_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <type_traits>

#include "kernel/kernel.h"
#include "kernel/numerics.h"

HWY_BEFORE_NAMESPACE();
namespace gradbus::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using WordTag = hn::RebindToUnsigned<FloatTag>;
using DoubleTag = hn::Repartition<double, FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<WordTag>;
using Doubles = hn::Vec<DoubleTag>;

// Hardware prefetchers stop at every page, and shared memory has small pages.
inline constexpr size_t kPrefetchDistance = 768;

// These go through bytes because the address may not be aligned even to an element.
template <class Tag>
HWY_INLINE hn::Vec<Tag> LoadVector(Tag tag, const std::byte* from) {
  const hn::Repartition<uint8_t, Tag> bytes;
  return hn::BitCast(tag, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from)));
}
template <class Vector>
HWY_INLINE void StoreVector(Vector vector, std::byte* to) {
  const hn::Repartition<uint8_t, hn::DFromV<Vector>> bytes;
  hn::StoreU(hn::BitCast(bytes, vector), bytes, reinterpret_cast<uint8_t*>(to));
}

// Past the cache, which spares reading the line that it overwrites. `to` is aligned to a vector.
template <class Vector>
HWY_INLINE void StreamVector(Vector vector, std::byte* to) {
  hn::Stream(hn::BitCast(FloatTag(), vector), FloatTag(), reinterpret_cast<float*>(to));
}

// In integers, since the bfloat16 instructions flush subnormals. May lose a NaN.
HWY_INLINE Floats RoundToBFloat16(Floats value) {
  const WordTag w;
  const Words bits = hn::BitCast(w, value);
  const Words bias = hn::Add(hn::Set(w, 0x7FFF), hn::And(hn::ShiftRight<16>(bits), hn::Set(w, 1)));
  return hn::BitCast(FloatTag(), hn::And(hn::Add(bits, bias), hn::Set(w, 0xFFFF0000)));
}

// Rounds an input to a 16-bit `type`. A NaN stays a NaN.
HWY_INLINE Floats RoundInput(DataType type, Floats value) {
  const hn::Rebind<hwy::float16_t, FloatTag> half;
  const Floats rounded = type == DataType::kBFloat16
                             ? RoundToBFloat16(value)
                             : hn::PromoteTo(FloatTag(), hn::DemoteTo(half, value));
  return hn::IfThenElse(hn::IsNaN(value), value, rounded);
}

// From bfloat16 to bfloat16 a pair holds the even and the odd elements, which takes no shuffles.
// Otherwise it holds the first and the second half.
template <class In, class Out>
inline constexpr bool kEvenOdd = std::is_same_v<In, BFloat16> && std::is_same_v<Out, BFloat16>;

template <class In, bool EvenOdd>
HWY_INLINE void LoadPair(const std::byte* from, Floats& a, Floats& b) {
  const FloatTag f;
  const std::byte* second = from + (hn::Lanes(f) * sizeof(In));
  if constexpr (EvenOdd) {
    const Words both = LoadVector(WordTag(), from);
    a = hn::BitCast(f, hn::ShiftLeft<16>(both));
    b = hn::BitCast(f, hn::And(both, hn::Set(WordTag(), 0xFFFF0000)));
  } else if constexpr (std::is_same_v<In, float>) {
    a = LoadVector(f, from);
    b = LoadVector(f, second);
  } else {
    using Lane = std::conditional_t<std::is_same_v<In, BFloat16>, hwy::bfloat16_t, hwy::float16_t>;
    const hn::Rebind<Lane, FloatTag> half;
    a = hn::PromoteTo(f, LoadVector(half, from));
    b = hn::PromoteTo(f, LoadVector(half, second));
  }
}

// Rounds a finite pair to the 16-bit type Out, in place, and returns it packed.
template <class In, class Out>
HWY_INLINE Words PackPair(Floats& a, Floats& b) {
  const WordTag w;
  const hn::Repartition<uint16_t, FloatTag> shorts;
  if constexpr (std::is_same_v<Out, Float16>) {
    const hn::Rebind<hwy::float16_t, FloatTag> half;
    const hn::RebindToUnsigned<decltype(half)> half_bits;
    const auto low = hn::DemoteTo(half, a);
    const auto high = hn::DemoteTo(half, b);
    a = hn::PromoteTo(FloatTag(), low);
    b = hn::PromoteTo(FloatTag(), high);
    return hn::BitCast(
        w, hn::Combine(shorts, hn::BitCast(half_bits, high), hn::BitCast(half_bits, low)));
  } else {
    a = RoundToBFloat16(a);
    b = RoundToBFloat16(b);
    if constexpr (kEvenOdd<In, Out>) {
      return hn::Or(hn::ShiftRight<16>(hn::BitCast(w, a)), hn::BitCast(w, b));
    } else {
      return hn::BitCast(w, hn::ConcatOdd(shorts, hn::BitCast(shorts, b), hn::BitCast(shorts, a)));
    }
  }
}

// The bits of the smallest float that rounds to infinity in each type.
constexpr int32_t OverflowBits(float) { return 0x7F800000; }
constexpr int32_t OverflowBits(BFloat16) { return 0x7F7F8000; }
constexpr int32_t OverflowBits(Float16) { return 0x477FF000; }

// Whether every lane is finite and stays so in Out. As integers, NaNs sort above infinity.
template <class Out>
HWY_INLINE bool AllFit(Floats a, Floats b, Floats c, Floats d) {
  const hn::RebindToSigned<FloatTag> s;
  const auto largest = hn::Max(hn::Max(hn::BitCast(s, hn::Abs(a)), hn::BitCast(s, hn::Abs(b))),
                               hn::Max(hn::BitCast(s, hn::Abs(c)), hn::BitCast(s, hn::Abs(d))));
  return hn::AllTrue(s, hn::Lt(largest, hn::Set(s, OverflowBits(Out{}))));
}

// A float's square is exact as a double, and can neither overflow nor vanish.
HWY_INLINE Doubles AddSquares(Doubles sum, Floats value) {
  const Doubles low = hn::PromoteLowerTo(DoubleTag(), value);
  const Doubles high = hn::PromoteUpperTo(DoubleTag(), value);
  return hn::MulAdd(high, high, hn::MulAdd(low, low, sum));
}

HWY_INLINE void PrefetchAhead(const std::byte* from, size_t bytes) {
  for (size_t line = 0; line < bytes; line += 64) hwy::Prefetch(from + kPrefetchDistance + line);
}

// Works from element `begin`, and returns where it stopped: short of the end, or before a block
// whose result is not finite. That block is untouched, so its inputs can still be examined.
template <class In, class Out, bool Accumulates>
size_t SumWhileFinite(const KernelArgs& args, size_t begin, OpStats& stats) {
  const size_t lanes = hn::Lanes(FloatTag());
  const size_t block = 4 * lanes;
  // Copies, because every store might alias `args` for all the compiler knows.
  const auto sources = args.sources;
  const auto destinations = args.destinations;
  const size_t count = args.count;
  const DataType reduce_type = args.spec.reduce_type;
  const bool rounds = reduce_type != args.spec.input_type && reduce_type != DataType::kFloat32;
  const Floats factor = hn::Set(
      FloatTag(), static_cast<float>(Factor(args.spec.reduction, args.spec.scale, sources.size())));

  const auto load = [&](const std::byte* from, Floats& a, Floats& b, Floats& c, Floats& d)
                        HWY_ATTR {
                          PrefetchAhead(from, block * sizeof(In));
                          LoadPair<In, kEvenOdd<In, Out>>(from, a, b);
                          LoadPair<In, kEvenOdd<In, Out>>(from + (2 * lanes * sizeof(In)), c, d);
                          if (HWY_LIKELY(!rounds)) return;
                          a = RoundInput(reduce_type, a);
                          b = RoundInput(reduce_type, b);
                          c = RoundInput(reduce_type, c);
                          d = RoundInput(reduce_type, d);
                        };

  const bool bypass_cache =
      args.bypass_cache &&
      std::ranges::all_of(destinations.subspan(args.cached_destinations), [&](const std::byte* to) {
        return reinterpret_cast<uintptr_t>(to + (begin * sizeof(Out))) % 64 == 0;
      });
  const size_t cached = bypass_cache ? args.cached_destinations : destinations.size();
  const auto store = [&](size_t element, auto... vectors) HWY_ATTR {
    for (size_t index = 0; index < destinations.size(); ++index) {
      std::byte* to = destinations[index] + (element * sizeof(Out));
      if (index >= cached) {
        ((StreamVector(vectors, to), to += lanes * sizeof(float)), ...);
      } else {
        ((StoreVector(vectors, to), to += lanes * sizeof(float)), ...);
      }
    }
  };

  Doubles squares_a = hn::Zero(DoubleTag());
  Doubles squares_b = squares_a;
  Doubles squares_c = squares_a;
  Doubles squares_d = squares_a;
  size_t i = begin;
  for (; i + block <= count; i += block) {
    Floats a, b, c, d;  // NOLINT(readability-isolate-declaration)
    load(sources[0] + (i * sizeof(In)), a, b, c, d);
    for (const std::byte* source : sources.subspan(1)) {
      Floats e, f, g, h;  // NOLINT(readability-isolate-declaration)
      load(source + (i * sizeof(In)), e, f, g, h);
      a = hn::Add(a, e);
      b = hn::Add(b, f);
      c = hn::Add(c, g);
      d = hn::Add(d, h);
    }
    if constexpr (Accumulates) {
      const std::byte* held = destinations[0] + (i * sizeof(Out));
      PrefetchAhead(held, block * sizeof(Out));
      Floats e, f, g, h;  // NOLINT(readability-isolate-declaration)
      LoadPair<Out, kEvenOdd<In, Out>>(held, e, f);
      LoadPair<Out, kEvenOdd<In, Out>>(held + (2 * lanes * sizeof(Out)), g, h);
      a = hn::Add(e, a);
      b = hn::Add(f, b);
      c = hn::Add(g, c);
      d = hn::Add(h, d);
    } else {
      a = hn::Mul(a, factor);
      b = hn::Mul(b, factor);
      c = hn::Mul(c, factor);
      d = hn::Mul(d, factor);
    }
    if (HWY_UNLIKELY(!AllFit<Out>(a, b, c, d))) break;

    if constexpr (std::is_same_v<Out, float>) {
      store(i, a, b, c, d);
    } else {
      store(i, PackPair<In, Out>(a, b), PackPair<In, Out>(c, d));
    }
    if constexpr (Accumulates) continue;
    squares_a = AddSquares(squares_a, a);
    squares_b = AddSquares(squares_b, b);
    squares_c = AddSquares(squares_c, c);
    squares_d = AddSquares(squares_d, d);
  }
  // No release store orders these.
  if (bypass_cache) hwy::FlushStream();
  stats.sum_of_squares += hn::ReduceSum(
      DoubleTag(), hn::Add(hn::Add(squares_a, squares_b), hn::Add(squares_c, squares_d)));
  return i;
}

using FusedKernel = size_t (*)(const KernelArgs&, size_t, OpStats&);

// Null if only the general kernel can run `spec`.
inline FusedKernel FindFusedKernel(const OpSpec& spec, bool accumulates) {
  FusedKernel kernel = nullptr;
  if (!Adds(spec.reduction) || !IsFloat(spec.input_type) || IsFloat8(spec.input_type) ||
      IsFloat8(spec.output_type) || spec.reduce_type == DataType::kFloat64) {
    return kernel;
  }
  // Without F16C, Highway emulates float16 in a way that turns infinities and NaNs into numbers.
  constexpr bool kHasFloat16 = HWY_TARGET <= HWY_AVX2;
  const bool uses_float16 = spec.input_type == DataType::kFloat16 ||
                            spec.reduce_type == DataType::kFloat16 ||
                            spec.output_type == DataType::kFloat16;
  if (uses_float16 && !kHasFloat16) return kernel;
  VisitFloat(spec.input_type, [&]<class In>(In) {
    VisitFloat(spec.output_type, [&]<class Out>(Out) {
      if constexpr (!std::is_same_v<In, double> && !std::is_same_v<Out, double> &&
                    (kKernelCasts || std::is_same_v<In, Out>)) {
        kernel =
            accumulates ? &SumWhileFinite<In, Out, kKernelCasts> : &SumWhileFinite<In, Out, false>;
      }
    });
  });
  return kernel;
}

}  // namespace gradbus::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
