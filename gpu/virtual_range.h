#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "gpu/driver.h"

namespace gradbus::gpu {

// Reserved GPU addresses, with allocations mapped one after another from the start. Such memory
// lives until the last process unmaps it, so neither side can pull it from under the other.
class VirtualRange {
 public:
  VirtualRange(const Context& context, uint64_t bytes);
  VirtualRange(const VirtualRange&) = delete;
  VirtualRange& operator=(const VirtualRange&) = delete;
  // No stream may still use the memory.
  ~VirtualRange();

  CUdeviceptr address() const { return address_; }
  uint64_t size() const { return size_; }

  // Maps an allocation for reading and writing. Takes over `handle`, even if that fails.
  void Append(CUmemGenericAllocationHandle handle, uint64_t bytes);
  // Allocates exportable memory, and maps that. An error says that it failed to do `action`.
  void AppendNew(uint64_t bytes, std::string_view action);

 private:
  const Context context_;
  const uint64_t size_;
  CUdeviceptr address_ = 0;
  std::vector<uint64_t> ends_ = {0};  // Of the parts, as offsets.
};

// Describes memory on `context`'s GPU that can be exported by descriptor.
CUmemAllocationProp ExportableMemory(const Context& context);

}  // namespace gradbus::gpu
