#include "client/gpu/pointer.h"

#include <array>

#include "client/gpu/loaded_libraries.h"

namespace gradbus::client {

std::optional<GpuPointer> GpuPointer::At(uintptr_t address) {
  const gpu::Driver* cu = LoadedDriver();
  if (cu == nullptr || cu->cuPointerGetAttributes == nullptr) return std::nullopt;
  GpuPointer pointer;
  uint32_t type = 0;
  uint32_t managed = 0;
  uint32_t has_handle = 0;
  CUmemoryPool pool = nullptr;
  CUdeviceptr start = 0;
  std::array names = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      CU_POINTER_ATTRIBUTE_BUFFER_ID,
                      CU_POINTER_ATTRIBUTE_IS_MANAGED,
                      CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                      CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                      CU_POINTER_ATTRIBUTE_RANGE_START_ADDR};
  std::array<void*, names.size()> values = {&type,    &pointer.ordinal, &pointer.buffer_id,
                                            &managed, &has_handle,      static_cast<void*>(&pool),
                                            &start};
  const CUresult result =
      cu->cuPointerGetAttributes(names.size(), names.data(), values.data(), address);
  // After a kernel's fault the driver may not tell, and the host must not read a device pointer.
  if (result >= CUDA_ERROR_ILLEGAL_ADDRESS && result < CUDA_ERROR_NOT_PERMITTED) {
    cu->Check(result, "tell GPU memory from host memory");
  }
  if (result != CUDA_SUCCESS || (type != CU_MEMORYTYPE_DEVICE && managed == 0)) return std::nullopt;

  cu->CheckComplete();
  if (managed != 0 || pool != nullptr) return pointer;
  pointer.sharing = has_handle != 0 ? Sharing::kByHandle : Sharing::kByParts;
  if (has_handle != 0) {
    pointer.start = start;
  } else {
    // Names the physical memory, which can change under virtual addresses that stay reserved.
    cu->cuPointerGetAttribute(&pointer.block_id, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, address);
  }
  return pointer;
}

}  // namespace gradbus::client
