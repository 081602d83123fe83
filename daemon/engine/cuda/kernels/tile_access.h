// How one thread of a kernel reaches its elements of a tile. Both compilers read this file.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "daemon/engine/cuda/kernels/launch.h"

#ifdef __CUDACC__
#define GRADBUS_KERNEL_CODE __device__ __forceinline__
// Arrays stay in registers only if every index is a constant.
#define GRADBUS_UNROLL _Pragma("unroll")
#define GRADBUS_KEEP_LOOP _Pragma("unroll 1")
#else
#define GRADBUS_KERNEL_CODE inline
#define GRADBUS_UNROLL
#define GRADBUS_KEEP_LOOP
#endif

namespace gradbus::engine::cuda {

// The unit of one access, of the size and alignment of T.
template <class T>
struct alignas(std::min<size_t>(sizeof(T), kVectorBytes)) Words {
  using Word = std::conditional_t<sizeof(T) % 4 == 0, uint32_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;
  std::array<Word, sizeof(T) / sizeof(Word)> words;  // NOLINT(bugprone-sizeof-expression)
};

template <class T>
GRADBUS_KERNEL_CODE Words<T>* At(uint64_t address) {
#ifdef __CUDACC__
  return static_cast<Words<T>*>(__cvta_global_to_generic(address));
#else
  if (address % alignof(Words<T>) != 0) std::abort();  // As a GPU would fault.
  return reinterpret_cast<Words<T>*>(address);         // NOLINT(performance-no-int-to-ptr)
#endif
}

// For a whole tile at aligned addresses. Neighbouring threads take neighbouring vectors.
template <size_t Elements, size_t Width>
struct VectorAccess {
  static constexpr size_t kElements = Elements;

  GRADBUS_KERNEL_CODE uint64_t Index(size_t vector) const {
    return tile_begin + (((vector * kBlockThreads) + thread) * Width);
  }

  template <class T>
  GRADBUS_KERNEL_CODE std::array<T, Elements> Load(uint64_t base) const {
    using Vector = std::array<T, Width>;
    std::array<Words<Vector>, Elements / Width> vectors;
    GRADBUS_UNROLL
    for (size_t v = 0; v < vectors.size(); ++v) {
      vectors[v] = *At<Vector>(base + (Index(v) * sizeof(T)));
    }
    return std::bit_cast<std::array<T, Elements>>(vectors);
  }

  template <class T>
  GRADBUS_KERNEL_CODE void Store(uint64_t base, const std::array<T, Elements>& values) const {
    using Vector = std::array<T, Width>;
    const auto vectors = std::bit_cast<std::array<Words<Vector>, Elements / Width>>(values);
    GRADBUS_UNROLL
    for (size_t v = 0; v < vectors.size(); ++v) {
      *At<Vector>(base + (Index(v) * sizeof(T))) = vectors[v];
    }
  }

  // Returns the index of this thread's element `i`, and whether that exists.
  GRADBUS_KERNEL_CODE uint64_t IndexOf(uint32_t i) const { return Index(i / Width) + (i % Width); }
  static GRADBUS_KERNEL_CODE bool Has(uint32_t i) { return i < Elements; }

  uint64_t tile_begin;
  uint32_t thread;
};

// For any tile. Past the end it loads zeros, which count for nothing, and stores nothing.
template <size_t Elements>
struct ScalarAccess {
  static constexpr size_t kElements = Elements;

  template <class T>
  GRADBUS_KERNEL_CODE std::array<T, Elements> Load(uint64_t base) const {
    std::array<T, Elements> values{};
    GRADBUS_UNROLL
    for (uint32_t i = 0; i < Elements; ++i) {
      if (i * kBlockThreads >= left) continue;
      values[i] =
          std::bit_cast<T>(*At<T>(base + ((first + (size_t{i} * kBlockThreads)) * sizeof(T))));
    }
    return values;
  }

  template <class T>
  GRADBUS_KERNEL_CODE void Store(uint64_t base, const std::array<T, Elements>& values) const {
    GRADBUS_UNROLL
    for (uint32_t i = 0; i < Elements; ++i) {
      if (i * kBlockThreads >= left) continue;
      *At<T>(base + ((first + (size_t{i} * kBlockThreads)) * sizeof(T))) =
          std::bit_cast<Words<T>>(values[i]);
    }
  }

  GRADBUS_KERNEL_CODE uint64_t IndexOf(uint32_t i) const {
    return first + (size_t{i} * kBlockThreads);
  }
  GRADBUS_KERNEL_CODE bool Has(uint32_t i) const {
    return i < Elements && i * kBlockThreads < left;
  }

  uint64_t first;  // This thread's first element.
  uint32_t left;   // Elements from there to the end of the tile.
};

}  // namespace gradbus::engine::cuda
