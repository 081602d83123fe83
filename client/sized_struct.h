// Reading and writing the C ABI's structs, which may come from an older or a newer header.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "base/error.h"
#include "base/version.h"
#include "client/include/gradbus.h"

namespace gradbus::client {

// No header will ever have a larger struct, so such a size is uninitialized memory.
inline constexpr size_t kLargestStruct = 1024;

// The size of each struct in the first release. Later fields read as zero if a caller lacks them.
template <class T>
inline constexpr size_t kFirstSize = sizeof(T);
template <>
inline constexpr size_t kFirstSize<gradbus_op> = offsetof(gradbus_op, stream);
template <>
inline constexpr size_t kFirstSize<gradbus_tensor> = offsetof(gradbus_tensor, accumulator);
template <>
inline constexpr size_t kFirstSize<gradbus_group_options> = offsetof(gradbus_group_options, weight);

// Returns the size that the caller's struct states.
template <class T>
size_t StatedSize(const void* from, const char* name) {
  if (from == nullptr) Throw(ErrorCode::kInvalidArgument, "the {} is NULL; pass one", name);
  size_t size = 0;
  std::memcpy(&size, from, sizeof(size));
  if (size < kFirstSize<T> || size > kLargestStruct) {
    Throw(ErrorCode::kInvalidArgument, "the {} states a size of {}; begin it with its _INIT macro",
          name, size);
  }
  return size;
}

template <class T>
T ReadStruct(const void* from, const char* name) {
  const auto* bytes = static_cast<const std::byte*>(from);
  const size_t size = StatedSize<T>(from, name);
  const size_t known = std::min(size, sizeof(T));
  if (std::any_of(bytes + known, bytes + size, [](std::byte b) { return b != std::byte{}; })) {
    Throw(ErrorCode::kUnsupported,
          "the {} sets a field that libgradbus {} does not have; upgrade the library", name,
          kVersion);
  }
  T value{};
  std::memcpy(&value, from, known);
  return value;
}

}  // namespace gradbus::client
