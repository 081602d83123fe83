// Checks and copies the C ABI's structs. Each states its own size, because a program may have been
// built against another version of the header. Fields that it lacks read as zero.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "base/error.h"
#include "base/version.h"
#include "client/include/gradbus.h"

namespace gradbus::client {

// A stated size above this is taken for uninitialized memory.
inline constexpr size_t kMaxStructSize = 1024;

// The size that a struct had in the first release.
template <class T>
inline constexpr size_t kFirstSize = sizeof(T);
template <>
inline constexpr size_t kFirstSize<gradbus_op> = offsetof(gradbus_op, peer);

// Returns the size that the caller's struct states.
template <class T>
size_t StatedSize(const void* from, const char* name) {
  if (from == nullptr) Throw(ErrorCode::kInvalidArgument, "the {} is NULL; pass one", name);
  size_t size = 0;
  std::memcpy(&size, from, sizeof(size));
  if (size < kFirstSize<T> || size > kMaxStructSize) {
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
