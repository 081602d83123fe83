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
#include "daemon/engine/numerics.h"

namespace gradbus::engine::cuda {

// Stands for whichever floating-point type the launch names.
struct AnyFloat {};

// Calls `visit` with a value of T, or of the type that `type` names if T is AnyFloat.
template <class T, class Visitor>
GRADBUS_KERNEL_CODE void VisitType(DataType type, Visitor visit) {
  if constexpr (std::is_same_v<T, AnyFloat>) {
    VisitFloat(type, visit);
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

  GRADBUS_KERNEL_CODE void Run() {
    Sums total = Identity();
    const uint32_t terms = Accumulates && operands_.accumulators != 0 ? operands_.accumulators : 1;
    const uint32_t run = operands_.sources / terms;
    GRADBUS_KEEP_LOOP
    for (uint32_t t = 0; t < terms; ++t) {
      Sums term = Reduce(t * run, (t + 1) * run);
      if (Accumulates && operands_.accumulators != 0) {
        Accumulate(piece_[kAddresses + operands_.sources + t], term);
        Fold(Reduction::kSum, total, term);
      } else {
        total = term;
      }
    }
    if (operands_.destinations != 0) Deliver(total);
  }

 private:
  static constexpr size_t kElements = Access::kElements;
  using Sums = std::array<Sum, kElements>;

  // Only the kernels for every type bother with the other reductions.
  GRADBUS_KERNEL_CODE Reduction reduction() const {
    return std::is_same_v<In, AnyFloat> ? math_.reduction : Reduction::kSum;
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

  GRADBUS_KERNEL_CODE Sums Reduce(uint32_t first, uint32_t end) {
    Sums sums = Identity();
    VisitType<In>(math_.input_type, [&]<class T>(T) {
      auto next = access_.template Load<T>(piece_[kAddresses + first]);
      GRADBUS_KEEP_LOOP
      for (uint32_t source = first; source < end; ++source) {
        const auto inputs = next;
        // The next source is loaded while this one is added.
        if (source + 1 < end) next = access_.template Load<T>(piece_[kAddresses + source + 1]);
        FoldSource(source, inputs, sums);
      }
    });
    return sums;
  }

  template <class T>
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
      }
      Fold(reduction(), sums, values);
    });
  }

  // Adds `term` to the accumulator, and leaves in it what the accumulator then holds.
  GRADBUS_KERNEL_CODE void Accumulate(uint64_t accumulator, Sums& term) {
    VisitReduceType<Sum>(math_.reduce_type, [&]<class T>(T) {
      auto held = access_.template Load<T>(accumulator);
      GRADBUS_UNROLL
      for (size_t i = 0; i < kElements; ++i) {
        held[i] = Narrow<T>(Widen(held[i]) + term[i]);
        term[i] = Widen(held[i]);
      }
      access_.Store(accumulator, held);
    });
  }

  GRADBUS_KERNEL_CODE void Deliver(const Sums& sums) {
    VisitType<Out>(math_.output_type, [&]<class T>(T) {
      const auto factor = static_cast<Sum>(math_.factor);
      std::array<T, kElements> results;
      double squares = 0;
      uint32_t nonfinite = 0;
      GRADBUS_UNROLL
      for (size_t i = 0; i < kElements; ++i) {
        results[i] = Narrow<T>(sums[i] * factor);
        const auto stored = Widen(results[i]);
        squares += static_cast<double>(stored) * stored;
        nonfinite += IsFinite(stored) ? 0 : 1;
      }
      if ((piece_[kFlags] & kMeasured) != 0) stats_ += {squares, nonfinite};
      if (math_.verbatim && nonfinite != 0) results = access_.template Load<T>(piece_[kAddresses]);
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
  static constexpr bool kGeneral = std::is_same_v<In, AnyFloat>;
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
    FloatTile<In, Sum, Out, Accumulates, Access>(launch, piece, access, stats).Run();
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
    auto results = access.template Load<T>(addresses[0]);
    GRADBUS_KEEP_LOOP
    for (uint32_t source = 1; source < launch.operands.sources; ++source) {
      Fold(launch.arithmetic.reduction, results, access.template Load<T>(addresses[source]));
    }
    if (launch.arithmetic.divisor != 1) {
      GRADBUS_UNROLL
      for (T& result : results) result = Average(result, launch.arithmetic.divisor);
    }
    if ((piece[kFlags] & kMeasured) != 0) {
      GRADBUS_UNROLL
      for (const T result : results) stats.sum_of_squares += static_cast<double>(result) * result;
    }
    GRADBUS_KEEP_LOOP
    for (uint32_t d = 0; d < launch.operands.destinations; ++d) {
      access.Store(addresses[launch.operands.sources + d], results);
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
