#pragma once

#include <cstdint>
#include <optional>

namespace gradbus::client {

// What the driver says of an address in GPU memory.
struct GpuPointer {
  enum class Sharing : uint8_t {
    kByHandle,  // From cudaMalloc.
    kByParts,   // Virtual memory, if its owner made it exportable.
    kNone,      // Managed, or from a stream-ordered pool.
  };

  // Nothing for host memory, pinned or not. It never allocates.
  static std::optional<GpuPointer> At(uintptr_t address);

  int ordinal = 0;
  Sharing sharing = Sharing::kNone;
  // An address can come back as other memory, but a process never uses these numbers twice.
  uint64_t buffer_id = 0;
  uint64_t block_id = 0;
  uint64_t start = 0;  // Of the allocation, if it is from cudaMalloc.

  bool operator==(const GpuPointer&) const = default;
};

}  // namespace gradbus::client
