#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "gpu/driver.h"

namespace gradbus::gpu {

// A range of reserved GPU addresses, with allocations mapped one after another from its start. Such
// memory lives until the last process unmaps it, so one process cannot free it under another.
class VirtualRange {
 public:
  VirtualRange(const Context& context, uint64_t bytes);
  VirtualRange(const VirtualRange&) = delete;
  VirtualRange& operator=(const VirtualRange&) = delete;
  // Unmaps the allocations. No stream may still use them.
  ~VirtualRange();

  CUdeviceptr address() const { return address_; }
  uint64_t size() const { return size_; }

  // Maps an allocation for reading and writing. Takes over `handle`, even if that fails.
  void Append(CUmemGenericAllocationHandle handle, uint64_t bytes);
  // Allocates exportable memory, and maps that. An error says that it failed to do `action`.
  void AppendNew(uint64_t bytes, std::string_view action);
  // Lets another GPU read and write all that is mapped, and returns whether it can.
  bool OpenTo(const Context& peer) const;

 private:
  const Context context_;
  const uint64_t size_;
  CUdeviceptr address_ = 0;
  std::vector<uint64_t> ends_ = {0};  // The offset at which each mapping ends.
};

// Describes memory on `context`'s GPU that can be exported by descriptor.
CUmemAllocationProp ExportableMemory(const Context& context);

}  // namespace gradbus::gpu
