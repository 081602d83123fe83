// The kernel for every type and reduction, and the only one that meets non-finite values. It works
// on tiles that stay in the first-level cache, in plain loops that the compiler vectorizes.

// Highway includes this file once for each instruction set.
#if defined(GRADBUS_GENERAL_KERNEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADBUS_GENERAL_KERNEL_INL_H_
#undef GRADBUS_GENERAL_KERNEL_INL_H_
#else
#define GRADBUS_GENERAL_KERNEL_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "base/limits.h"
#include "kernel/kernel.h"
#include "kernel/numerics.h"

HWY_BEFORE_NAMESPACE();
namespace gradbus::HWY_NAMESPACE {

inline constexpr size_t kTile = 512;
static_assert(kMaxWorldSize <= kHeadroom);

template <class T>
using Tile = std::array<T, kTile>;

// Calls `visit` with a value of the type that stores `type`, in a kernel that reduces in Reduce.
template <class Reduce, class Visitor>
HWY_INLINE void VisitStored(DataType type, Visitor visit) {
  if constexpr (!kKernelCasts) {
    visit(Reduce{});
  } else {
    if constexpr (std::is_same_v<Reduce, float>) {
      if (IsFloat8(type)) return VisitFloat8(type, visit);
    }
    VisitFloat(type, visit);
  }
}

template <class T>
HWY_INLINE T LoadElement(const std::byte* array, size_t index) {
  T value;
  std::memcpy(&value, array + (index * sizeof(T)), sizeof(T));
  return value;
}

template <class T>
HWY_INLINE void Deliver(const KernelArgs& args, size_t begin, size_t count, const Tile<T>& tile) {
  for (std::byte* destination : args.destinations) {
    std::memcpy(destination + (begin * sizeof(T)), tile.data(), count * sizeof(T));
  }
}

template <Reduction Op, class T>
void FoldWith(T* HWY_RESTRICT so_far, const std::byte* HWY_RESTRICT next, size_t count) {
  for (size_t i = 0; i < count; ++i) so_far[i] = Combine<Op>(so_far[i], LoadElement<T>(next, i));
}

template <class T>
void Fold(Reduction reduction, T* so_far, const std::byte* next, size_t count) {
  VisitReduction<T>(reduction, [&]<Reduction Op>(ReductionTag<Op>)
                                   HWY_ATTR { FoldWith<Op>(so_far, next, count); });
}

template <class T>
double SumOfSquares(const T* values, size_t count) {
  if constexpr (sizeof(T) <= 2) {
    int64_t sum = 0;
    for (size_t i = 0; i < count; ++i) sum += int64_t{values[i]} * values[i];
    return static_cast<double>(sum);
  } else {
    // Independent sums, since the compiler may not reorder one.
    constexpr size_t kWays = 16;
    const auto square = [](T value) { return static_cast<double>(value) * value; };
    std::array<double, kWays> sums{};
    size_t i = 0;
    for (; i + kWays <= count; i += kWays) {
      for (size_t way = 0; way < kWays; ++way) sums[way] += square(values[i + way]);
    }
    double sum = 0;
    for (; i < count; ++i) sum += square(values[i]);
    for (const double part : sums) sum += part;
    return sum;
  }
}

// Loads `count` inputs of type In, rounded to Reduce. Returns whether they all came in finite.
template <class In, class Reduce, class Sum>
bool LoadRounded(const std::byte* HWY_RESTRICT source, size_t count, Sum* HWY_RESTRICT values) {
  uint32_t nonfinite = 0;
  for (size_t i = 0; i < count; ++i) {
    const auto value = Widen(LoadElement<In>(source, i));
    nonfinite |= IsFinite(value) ? 0 : 1;
    if constexpr (std::is_same_v<In, Reduce>) {
      values[i] = value;
    } else {
      values[i] = Widen(Narrow<Reduce>(value));
    }
  }
  return nonfinite == 0;
}

inline uint32_t TermsOf(const KernelArgs& args) {
  return args.terms != 0 ? args.terms : args.sources.size();
}

template <class T>
bool AllFinite(const Tile<T>& values, size_t count) {
  uint32_t nonfinite = 0;
  for (size_t i = 0; i < count; ++i) nonfinite |= IsFinite(values[i]) ? 0 : 1;
  return nonfinite == 0;
}

// Adds the sources again, scaled down so that their sum cannot overflow.
template <class Reduce, class Sum>
void SumScaledDown(const KernelArgs& args, size_t begin, size_t count, Tile<Sum>& sums) {
  alignas(64) Tile<Sum> next;
  std::fill_n(sums.begin(), count, -Sum{0});
  for (size_t s = 0; s < args.sources.size(); ++s) {
    bool finite = true;
    VisitStored<Reduce>(args.spec.input_type, [&]<class In>(In) HWY_ATTR {
      finite = LoadRounded<In, Reduce>(args.sources[s] + (begin * sizeof(In)), count, next.data());
    });
    for (size_t i = 0; i < count; ++i) next[i] = ScaleDown(next[i]);
    if (!finite && !args.scaled_sources.empty()) {
      for (size_t i = 0; i < count; ++i) {
        if (IsFinite(next[i])) continue;
        next[i] = LoadElement<Sum>(args.scaled_sources[s], begin + i);
      }
    }
    for (size_t i = 0; i < count; ++i) sums[i] += next[i];
  }
}

template <class Reduce, class Sum>
void AccumulateTile(const KernelArgs& args, size_t begin, size_t count, const Tile<Sum>& sums) {
  alignas(64) Tile<Sum> held;
  alignas(64) Tile<Sum> totals;
  VisitFloat(args.spec.output_type, [&]<class T>(T) HWY_ATTR {
    for (size_t i = 0; i < count; ++i) {
      held[i] = static_cast<Sum>(Widen(LoadElement<T>(args.destinations[0], begin + i)));
      totals[i] = held[i] + sums[i];
    }
  });
  if (!AllFinite(totals, count)) {
    SumScaledDown<Reduce>(args, begin, count, totals);
    for (size_t i = 0; i < count; ++i) totals[i] = Accumulated(held[i], sums[i], totals[i]);
  }
  VisitFloat(args.spec.output_type, [&]<class T>(T) HWY_ATTR {
    alignas(64) Tile<T> results;
    for (size_t i = 0; i < count; ++i) results[i] = Narrow<T>(totals[i]);
    Deliver(args, begin, count, results);
  });
}

template <class Reduce, class Sum>
void ScaleTile(const KernelArgs& args, size_t begin, size_t count, Tile<Sum>& sums) {
  const double factor = Factor(args.spec.reduction, args.spec.scale, TermsOf(args));
  const auto rounded = static_cast<Sum>(factor);
  if (IsReducing(args.spec.kind) && Adds(args.spec.reduction) && !AllFinite(sums, count)) {
    alignas(64) Tile<Sum> scaled;
    SumScaledDown<Reduce>(args, begin, count, scaled);
    for (size_t i = 0; i < count; ++i)
      sums[i] = IsFinite(sums[i]) ? sums[i] * rounded : ScaleUp(scaled[i], factor, TermsOf(args));
  } else if (factor != 1) {
    for (size_t i = 0; i < count; ++i) sums[i] *= rounded;
  }
  if (!args.saturates) return;
  constexpr Sum kLargest = Widen(BFloat16{0x7F7F});
  for (size_t i = 0; i < count; ++i)
    sums[i] = IsFinite(sums[i]) ? std::clamp(sums[i], -kLargest, kLargest) : sums[i];
}

template <class Out, class Sum>
void FinishFloatTile(const KernelArgs& args, size_t begin, size_t count, const Tile<Sum>& sums,
                     OpStats& stats) {
  alignas(64) Tile<Out> results;
  alignas(64) Tile<decltype(Widen(Out{}))> widened;
  uint32_t nonfinite = 0;
  for (size_t i = 0; i < count; ++i) {
    results[i] = Narrow<Out>(sums[i]);
    widened[i] = Widen(results[i]);
    nonfinite += IsFinite(widened[i]) ? 0 : 1;
  }
  stats.nonfinite_count += nonfinite;
  stats.sum_of_squares += SumOfSquares(widened.data(), count);
  if (!IsReducing(args.spec.kind) && args.spec.input_type == args.spec.output_type) {
    // A plain copy keeps every bit, NaN payloads too.
    std::memcpy(results.data(), args.sources[0] + (begin * sizeof(Out)), count * sizeof(Out));
  }
  Deliver(args, begin, count, results);
}

template <class Reduce>
void FloatTile(const KernelArgs& args, size_t begin, size_t count, OpStats& stats) {
  using Sum = decltype(Widen(Reduce{}));
  alignas(64) Tile<Sum> sums;
  alignas(64) Tile<Sum> next;
  VisitStored<Reduce>(args.spec.input_type, [&]<class In>(In) HWY_ATTR {
    for (size_t s = 0; s < args.sources.size(); ++s) {
      const std::byte* source = args.sources[s] + (begin * sizeof(In));
      const bool finite =
          LoadRounded<In, Reduce>(source, count, s == 0 ? sums.data() : next.data());
      const size_t rank = args.first_source_rank + s;
      if (!finite && rank < kMaxRanksPerNode) stats.nonfinite_ranks[rank] = true;
      if (s == 0) continue;
      Fold(args.spec.reduction, sums.data(), reinterpret_cast<const std::byte*>(next.data()),
           count);
    }
  });
  if constexpr (kKernelCasts) {
    if (args.accumulates) return AccumulateTile<Reduce>(args, begin, count, sums);
  }
  ScaleTile<Reduce>(args, begin, count, sums);
  VisitStored<Reduce>(args.spec.output_type, [&]<class Out>(Out) HWY_ATTR {
    FinishFloatTile<Out>(args, begin, count, sums, stats);
  });
}

// Leaves the averages in `results` or, if it makes partial sums, all but their low bits.
template <class T>
void AverageTile(const KernelArgs& args, size_t begin, size_t count, Tile<T>& results) {
  using Low = ExactSum<T>::Low;
  const size_t lows = (args.count * sizeof(T)) + (begin * sizeof(Low));
  alignas(64) Tile<ExactSum<T>> sums;
  for (const std::byte* source : args.sources) {
    if (args.terms == 0) {
      for (size_t i = 0; i < count; ++i) sums[i].Add(LoadElement<T>(source, begin + i));
      continue;
    }
    for (size_t i = 0; i < count; ++i) {
      sums[i].high += LoadElement<T>(source, begin + i);
      sums[i].low += LoadElement<Low>(source + lows, i);
    }
  }
  if (!args.makes_partials) {
    const uint32_t terms = TermsOf(args);
    for (size_t i = 0; i < count; ++i) results[i] = sums[i].Average(terms);
    return;
  }
  for (size_t i = 0; i < count; ++i) results[i] = static_cast<T>(sums[i].Carried().high);
  for (std::byte* destination : args.destinations) {
    for (size_t i = 0; i < count; ++i) {
      const auto low = static_cast<Low>(sums[i].Carried().low);
      std::memcpy(destination + lows + (i * sizeof(low)), &low, sizeof(low));
    }
  }
}

template <class T>
void IntegerTile(const KernelArgs& args, size_t begin, size_t count, OpStats& stats) {
  alignas(64) Tile<T> results;
  if (args.spec.reduction == Reduction::kAverage) {
    AverageTile(args, begin, count, results);
  } else {
    std::memcpy(results.data(), args.sources[0] + (begin * sizeof(T)), count * sizeof(T));
    for (const std::byte* source : args.sources.subspan(1)) {
      Fold(args.spec.reduction, results.data(), source + (begin * sizeof(T)), count);
    }
  }
  stats.sum_of_squares += SumOfSquares(results.data(), count);
  Deliver(args, begin, count, results);
}

// Handles the `count` elements from `begin`, at most kTile of them.
inline void GeneralTile(const KernelArgs& args, size_t begin, size_t count, OpStats& stats) {
  const auto floats = [&]<class T>(T) HWY_ATTR { FloatTile<T>(args, begin, count, stats); };
  if constexpr (!kKernelCasts) {
    if (IsFloat8(args.spec.reduce_type)) return VisitFloat8(args.spec.reduce_type, floats);
  }
  if (IsFloat(args.spec.input_type)) {
    VisitFloat(args.spec.reduce_type, floats);
  } else {
    VisitInteger(args.spec.input_type,
                 [&]<class T>(T) HWY_ATTR { IntegerTile<T>(args, begin, count, stats); });
  }
}

}  // namespace gradbus::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
