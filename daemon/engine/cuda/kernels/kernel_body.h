// All that one thread of a kernel does. It is plain C++ over the host engine's arithmetic, so the
// tests run it on the CPU; kernels.cu adds only the sum of the threads' statistics.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "daemon/engine/cuda/kernels/launch.h"
#include "daemon/engine/cuda/kernels/tile_access.h"
#include "kernel/numerics.h"

namespace gradbus::engine::cuda {

// Stands for whichever floating-point type the launch names.
struct AnyFloat {};
// The same for the float8 types, and their partial sums in float32.
struct AnyFloat8 {};

template <class T>
inline constexpr bool kIsAny = std::is_same_v<T, AnyFloat> || std::is_same_v<T, AnyFloat8>;

// Calls `visit` with a value of T, or of the type that `type` names if T stands for several.
template <class T, class Visitor>
GRADBUS_KERNEL_CODE void VisitType(DataType type, Visitor visit) {
  if constexpr (std::is_same_v<T, AnyFloat>) {
    VisitFloat(type, visit);
  } else if constexpr (std::is_same_v<T, AnyFloat8>) {
    VisitFloat8(type, visit);
  } else {
    visit(T{});
  }
}

// Does the same for a reduce type whose sums are of type Sum.
template <class Sum, class Visitor>
GRADBUS_KERNEL_CODE void VisitReduceType(DataType type, Visitor visit) {
  if constexpr (std::is_same_v<Sum, float>) {
    if (type == DataType::kBFloat16) return visit(BFloat16{});
    if (type == DataType::kFloat16) return visit(Float16{});
  }
  visit(Sum{});
}

template <class T, size_t N>
GRADBUS_KERNEL_CODE void Fold(Reduction reduction, std::array<T, N>& so_far,
                              const std::array<T, N>& next) {
  VisitReduction<T>(reduction, [&]<Reduction Op>(ReductionTag<Op>) {
    GRADBUS_UNROLL
    for (size_t i = 0; i < N; ++i) so_far[i] = Combine<Op>(so_far[i], next[i]);
  });
}

// One thread's work on one tile of floating-point elements.
template <class In, class Sum, class Out, bool Accumulates, class Access>
class FloatTile {
 public:
  GRADBUS_KERNEL_CODE FloatTile(const Launch& launch, const uint64_t* piece, Access access,
                                KernelStats& stats)
      : math_(launch.arithmetic),
        operands_(launch.operands),
        piece_(piece),
        access_(access),
        stats_(stats) {}

  // Returns false if it stops at a sum that is not finite. It has then written only the first
  // `term` accumulators, and RunWithHeadroom() must finish each element.
  GRADBUS_KERNEL_CODE bool Run(uint32_t& term) {
    Sums total = Identity();
    const uint32_t run = operands_.sources / terms();
    GRADBUS_KEEP_LOOP
    for (term = 0; term < terms(); ++term) {
      Sums sums = Reduce<false>(term * run, (term + 1) * run);
      if (accumulates()) {
        if (!Accumulate(piece_[kAddresses + operands_.sources + term], sums)) return false;
        Fold(Reduction::kSum, total, sums);
      } else {
        total = sums;
      }
    }
    if (operands_.destinations == 0) return true;
    if (Adds(reduction()) && !AllFinite(total)) return false;
    const auto factor = static_cast<Sum>(math_.factor);
    GRADBUS_UNROLL
    for (Sum& value : total) value *= factor;
    Deliver(total, /*measurable=*/true);
    return true;
  }

  // Sums one element, whose first `written` accumulators are up to date. It also sums the element
  // scaled down, for which a whole tile would lack the registers.
  GRADBUS_KERNEL_CODE void RunWithHeadroom(uint32_t written) {
    Sum total = -Sum{0};
    Sum scaled_total = total;
    const uint32_t run = operands_.sources / terms();
    GRADBUS_KEEP_LOOP
    for (uint32_t term = 0; term < terms(); ++term) {
      Sum sum = 0;
      Sum scaled = 0;
      if (!accumulates() || term >= written) {
        sum = Reduce<false>(term * run, (term + 1) * run)[0];
        scaled = Reduce<true>(term * run, (term + 1) * run)[0];
      }
      if (accumulates()) {
        VisitReduceType<Sum>(math_.accumulator_type, [&]<class T>(T) {
          const uint64_t accumulator = piece_[kAddresses + operands_.sources + term];
          auto held = access_.template Load<T>(accumulator);
          if (term >= written) {
            held[0] = Narrow<T>(Accumulated(Widen(held[0]), sum, scaled));
            access_.Store(accumulator, held);
          }
          sum = Widen(held[0]);
        });
        scaled = ScaleDown(sum);
      }
      total += sum;
      scaled_total += scaled;
    }
    if (operands_.destinations == 0) return;
    Deliver({IsFinite(total) ? total * static_cast<Sum>(math_.factor)
                             : ScaleUp(scaled_total, math_.factor, accumulates() ? terms() : run)},
            !math_.makes_partials || IsFinite(scaled_total));
  }

 private:
  static constexpr size_t kElements = Access::kElements;
  using Sums = std::array<Sum, kElements>;

  GRADBUS_KERNEL_CODE bool accumulates() const {
    return Accumulates && operands_.accumulators != 0;
  }
  // The number of equal runs into which the sources fall.
  GRADBUS_KERNEL_CODE uint32_t terms() const { return accumulates() ? operands_.accumulators : 1; }

  static GRADBUS_KERNEL_CODE bool AllFinite(const Sums& sums) {
    bool finite = true;
    GRADBUS_UNROLL
    for (const Sum sum : sums) finite &= IsFinite(sum);
    return finite;
  }

  // Only the kernels for every type bother with the other reductions.
  GRADBUS_KERNEL_CODE Reduction reduction() const {
    return kIsAny<In> ? math_.reduction : Reduction::kSum;
  }

  // Folding into these changes nothing, not even the sign of a zero.
  GRADBUS_KERNEL_CODE Sums Identity() const {
    constexpr Sum kInfinity = std::numeric_limits<Sum>::infinity();
    Sum identity = -Sum{0};
    if (reduction() == Reduction::kMin) identity = kInfinity;
    if (reduction() == Reduction::kMax) identity = -kInfinity;
    if (reduction() == Reduction::kProduct) identity = 1;
    Sums values;
    GRADBUS_UNROLL
    for (Sum& value : values) value = identity;
    return values;
  }

  template <bool ScalesDown>
  GRADBUS_KERNEL_CODE Sums Reduce(uint32_t first, uint32_t end) {
    Sums sums = Identity();
    VisitType<In>(math_.input_type, [&]<class T>(T) {
      auto next = access_.template Load<T>(piece_[kAddresses + first]);
      GRADBUS_KEEP_LOOP
      for (uint32_t source = first; source < end; ++source) {
        const auto inputs = next;
        // The next source is loaded while this one is added.
        if (source + 1 < end) next = access_.template Load<T>(piece_[kAddresses + source + 1]);
        FoldSource<ScalesDown>(source, inputs, sums);
      }
    });
    return sums;
  }

  template <bool ScalesDown, class T>
  GRADBUS_KERNEL_CODE void FoldSource(uint32_t source, const std::array<T, kElements>& inputs,
                                      Sums& sums) {
    bool finite = true;
    GRADBUS_UNROLL
    for (const T input : inputs) finite &= IsFinite(Widen(input));
    if (!finite) stats_.Blame(piece_[kFirstSource] + source);
    VisitReduceType<Sum>(math_.reduce_type, [&]<class Reduced>(Reduced) {
      constexpr bool kRounds = !std::is_same_v<Reduced, Sum> && !std::is_same_v<Reduced, T>;
      Sums values;
      GRADBUS_UNROLL
      for (size_t i = 0; i < kElements; ++i) {
        values[i] = kRounds ? Widen(Narrow<Reduced>(Widen(inputs[i]))) : Widen(inputs[i]);
        if constexpr (ScalesDown) values[i] = ScaleDown(values[i]);
      }
      Fold(reduction(), sums, values);
    });
  }

  // Adds `sums` to the accumulator, and leaves in them what it then holds. If any would not be
  // finite, it writes nothing and returns false.
  GRADBUS_KERNEL_CODE bool Accumulate(uint64_t accumulator, Sums& sums) {
    bool finite = true;
    VisitReduceType<Sum>(math_.accumulator_type, [&]<class T>(T) {
      auto held = access_.template Load<T>(accumulator);
      GRADBUS_UNROLL
      for (size_t i = 0; i < kElements; ++i) sums[i] += Widen(held[i]);
      finite = AllFinite(sums);
      if (!finite) return;
      GRADBUS_UNROLL
      for (size_t i = 0; i < kElements; ++i) {
        held[i] = Narrow<T>(sums[i]);
        sums[i] = Widen(held[i]);
      }
      access_.Store(accumulator, held);
    });
    return finite;
  }

  GRADBUS_KERNEL_CODE void Deliver(const Sums& sums, bool measurable) {
    VisitType<Out>(math_.output_type, [&]<class T>(T) {
      std::array<T, kElements> results;
      double squares = 0;
      uint32_t nonfinite = 0;
      GRADBUS_UNROLL
      for (size_t i = 0; i < kElements; ++i) {
        results[i] = Narrow<T>(sums[i]);
        const auto stored = Widen(results[i]);
        squares += static_cast<double>(stored) * stored;
        nonfinite += IsFinite(stored) ? 0 : 1;
      }
      if (measurable && (piece_[kFlags] & kMeasured) != 0) stats_ += {squares, nonfinite};
      const uint64_t* destinations =
          piece_ + kAddresses + operands_.sources + operands_.accumulators;
      GRADBUS_KEEP_LOOP
      for (uint32_t d = 0; d < operands_.destinations; ++d) access_.Store(destinations[d], results);
    });
  }

  const Arithmetic& math_;
  const OperandCounts& operands_;
  const uint64_t* piece_;
  const Access access_;
  KernelStats& stats_;
};

// A kernel says how many elements of a tile a thread takes, how many of them go in one access, and
// what it does with them.
template <class In, class Sum, class Out, bool Accumulates>
struct FloatKernel {
  static constexpr bool kGeneral = kIsAny<In>;
  // A GPU needs more than 32 KiB in flight on each multiprocessor to reach its bandwidth. This
  // gives it 48 to 64, which is as much as the registers hold.
  static constexpr size_t kUsualElements = Accumulates || sizeof(In) == 4 ? 16 : 24;
  static constexpr size_t kElements = kGeneral ? 8 : kUsualElements;
  // The widest type fills a vector. An accumulator may be float32 whatever the others are.
  static constexpr size_t kWidest =
      std::max({sizeof(In), sizeof(Out), size_t{Accumulates ? 4 : 1}});
  static constexpr size_t kWidth = kVectorBytes / (kGeneral ? sizeof(double) : kWidest);

  template <class Access>
  static GRADBUS_KERNEL_CODE void Run(const Launch& launch, const uint64_t* piece, Access access,
                                      KernelStats& stats) {
    uint32_t written = 0;
    if (FloatTile<In, Sum, Out, Accumulates, Access>(launch, piece, access, stats).Run(written))
      return;
    GRADBUS_KEEP_LOOP
    for (uint32_t i = 0; access.Has(i); ++i) {
      FloatTile<In, Sum, Out, Accumulates, ScalarAccess<1>>(launch, piece, {access.IndexOf(i), 1},
                                                            stats)
          .RunWithHeadroom(written);
    }
  }
};

template <class T>
struct IntegerKernel {
  static constexpr size_t kElements = sizeof(T) == 8 ? 8 : 16;
  static constexpr size_t kWidth = kVectorBytes / sizeof(T);

  template <class Access>
  static GRADBUS_KERNEL_CODE void Run(const Launch& launch, const uint64_t* piece, Access access,
                                      KernelStats& stats) {
    const uint64_t* addresses = piece + kAddresses;
    const uint32_t sources = launch.operands.sources;
    std::array<T, Access::kElements> results;
    if (launch.arithmetic.reduction == Reduction::kAverage) {
      std::array<ExactSum<T>, Access::kElements> sums;
      GRADBUS_KEEP_LOOP
      for (uint32_t source = 0; source < sources; ++source) {
        const auto values = access.template Load<T>(addresses[source]);
        GRADBUS_UNROLL
        for (size_t i = 0; i < Access::kElements; ++i) sums[i].Add(values[i]);
      }
      GRADBUS_UNROLL
      for (size_t i = 0; i < Access::kElements; ++i) results[i] = sums[i].Average(sources);
    } else {
      results = access.template Load<T>(addresses[0]);
      GRADBUS_KEEP_LOOP
      for (uint32_t source = 1; source < sources; ++source) {
        Fold(launch.arithmetic.reduction, results, access.template Load<T>(addresses[source]));
      }
    }
    if ((piece[kFlags] & kMeasured) != 0) {
      GRADBUS_UNROLL
      for (const T result : results) stats.sum_of_squares += static_cast<double>(result) * result;
    }
    GRADBUS_KEEP_LOOP
    for (uint32_t d = 0; d < launch.operands.destinations; ++d) {
      access.Store(addresses[sources + d], results);
    }
  }
};

template <class Kernel>
inline constexpr uint32_t kTileElements = Kernel::kElements * kBlockThreads;

// Which thread takes which element depends on the launch alone, so the statistics do not depend on
// timing.
template <class Kernel>
GRADBUS_KERNEL_CODE KernelStats RunThread(const Launch& launch, uint32_t block, uint32_t blocks,
                                          uint32_t thread) {
  // It takes fewer elements at a time than with vectors, since each needs an address and a guard.
  constexpr uint32_t kScalars = 8;
  KernelStats stats;
  const uint64_t* piece = launch.words.data();
  uint64_t first_tile = 0;
  for (uint64_t tile = block; tile < launch.tiles; tile += blocks) {
    for (; tile >= piece[kEndTile]; piece += launch.stride()) first_tile = piece[kEndTile];
    const uint64_t begin = (tile - first_tile) * kTileElements<Kernel>;
    const uint64_t left = piece[kCount] - begin;
    if (left >= kTileElements<Kernel> && (piece[kFlags] & kAligned) != 0) {
      Kernel::Run(launch, piece, VectorAccess<Kernel::kElements, Kernel::kWidth>{begin, thread},
                  stats);
      continue;
    }
    const uint32_t size = left < kTileElements<Kernel> ? left : kTileElements<Kernel>;
    GRADBUS_KEEP_LOOP
    for (uint32_t first = thread; first < size; first += kScalars * kBlockThreads) {
      Kernel::Run(launch, piece, ScalarAccess<kScalars>{begin + first, size - first}, stats);
    }
  }
  return stats;
}

GRADBUS_KERNEL_CODE void StoreBlockStats(const Launch& launch, uint32_t block, KernelStats stats) {
  Words<KernelStats>* slot = At<KernelStats>(launch.block_stats + (block * sizeof(KernelStats)));
  if (block < launch.kept_stats) stats += std::bit_cast<KernelStats>(*slot);
  *slot = std::bit_cast<Words<KernelStats>>(stats);
}

}  // namespace gradbus::engine::cuda
