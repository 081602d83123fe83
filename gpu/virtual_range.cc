#include "gpu/virtual_range.h"

namespace gradbus::gpu {

VirtualRange::VirtualRange(const Context& context, uint64_t bytes)
    : context_(context), size_(bytes) {
  const Driver& cu = *context_.driver;
  const ContextScope scope(context_);
  cu.Check(cu.cuMemAddressReserve(&address_, bytes, 0, 0, 0), "reserve GPU addresses");
}

VirtualRange::~VirtualRange() {
  const Driver& cu = *context_.driver;
  const ContextScope scope(context_);
  for (size_t i = 1; i < ends_.size(); ++i) {
    cu.cuMemUnmap(address_ + ends_[i - 1], ends_[i] - ends_[i - 1]);
  }
  cu.cuMemAddressFree(address_, size_);
}

void VirtualRange::Append(CUmemGenericAllocationHandle handle, uint64_t bytes) {
  const Driver& cu = *context_.driver;
  const ContextScope scope(context_);
  const CUdeviceptr start = address_ + ends_.back();
  const CUresult mapped = cu.cuMemMap(start, bytes, 0, handle, 0);
  // The mapping holds the memory from here on.
  cu.cuMemRelease(handle);
  cu.Check(mapped, "map GPU memory");
  ends_.push_back(ends_.back() + bytes);
  const CUmemAccessDesc access = {ExportableMemory(context_).location,
                                  CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  cu.Check(cu.cuMemSetAccess(start, bytes, &access, 1), "reach mapped GPU memory");
}

void VirtualRange::AppendNew(uint64_t bytes, std::string_view action) {
  const CUmemAllocationProp properties = ExportableMemory(context_);
  CUmemGenericAllocationHandle handle = 0;
  context_.driver->Check(context_.driver->cuMemCreate(&handle, bytes, &properties, 0), action);
  Append(handle, bytes);
}

bool VirtualRange::OpenTo(const Context& peer) const {
  const ContextScope scope(context_);
  const CUmemAccessDesc access = {ExportableMemory(peer).location,
                                  CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return context_.driver->cuMemSetAccess(address_, ends_.back(), &access, 1) == CUDA_SUCCESS;
}

CUmemAllocationProp ExportableMemory(const Context& context) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = context.ordinal;
  return properties;
}

}  // namespace gradbus::gpu
