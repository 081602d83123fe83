#pragma once

#include <cstdint>
#include <optional>

namespace gradbus::client {

// The driver's attributes of an address in GPU memory.
struct GpuPointer {
  enum class Sharing : uint8_t {
    kByHandle,  // From cudaMalloc.
    kByParts,   // Virtual memory, if its owner made it exportable.
    kNone,      // Managed, or from a stream-ordered pool.
  };

  // Looks `address` up without allocating. Returns nothing for host memory, pinned or not.
  static std::optional<GpuPointer> At(uintptr_t address);

  int ordinal = 0;
  Sharing sharing = Sharing::kNone;
  // These identify the memory. An address may be reused, but a process never uses an id twice.
  uint64_t buffer_id = 0;
  uint64_t block_id = 0;
  uint64_t start = 0;  // The allocation's first address, if it is from cudaMalloc.

  bool operator==(const GpuPointer&) const = default;
};

}  // namespace gradbus::client
