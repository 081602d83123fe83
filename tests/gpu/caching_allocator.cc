// A caching allocator that reaches CUDA as PyTorch's does. It imports cudaMalloc and cudaFree,
// looks the driver's functions up by name, and when an allocation fails it frees its cache and
// retries at once. One thread may call it.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <bit>
#include <cstddef>
#include <map>

namespace {

struct Block {
  size_t bytes = 0;
  bool expandable = false;
  bool cached = false;
};

std::map<void*, Block> blocks;
void* unmap = nullptr;

void* MapNew(size_t bytes) {
  if (unmap == nullptr) cuGetProcAddress("cuMemUnmap", &unmap, CUDA_VERSION, 0, nullptr);
  CUmemAllocationProp properties{};
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  CUmemGenericAllocationHandle handle = 0;
  if (cuMemCreate(&handle, bytes, &properties, 0) != CUDA_SUCCESS) return nullptr;
  CUdeviceptr address = 0;
  const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  cuMemAddressReserve(&address, bytes, 0, 0, 0);
  cuMemMap(address, bytes, 0, handle, 0);
  cuMemRelease(handle);
  cuMemSetAccess(address, bytes, &access, 1);
  return std::bit_cast<void*>(address);
}

void* TryAllocate(size_t bytes, bool expandable) {
  void* memory = nullptr;
  if (expandable) return MapNew(bytes);
  return cudaMalloc(&memory, bytes) == cudaSuccess ? memory : nullptr;
}

void EmptyCache() {
  std::erase_if(blocks, [](const auto& entry) {
    const auto& [memory, block] = entry;
    if (block.cached && block.expandable) {
      reinterpret_cast<decltype(&cuMemUnmap)>(unmap)(std::bit_cast<CUdeviceptr>(memory),
                                                     block.bytes);
    } else if (block.cached) {
      cudaFree(memory);
    }
    return block.cached;
  });
}

}  // namespace

// Null if there is no room.
extern "C" [[gnu::visibility("default")]] void* AllocateBlock(size_t bytes, bool expandable) {
  void* memory = TryAllocate(bytes, expandable);
  if (memory == nullptr) {
    EmptyCache();
    memory = TryAllocate(bytes, expandable);
  }
  if (memory != nullptr) blocks[memory] = {bytes, expandable};
  return memory;
}

extern "C" [[gnu::visibility("default")]] void CacheBlock(void* memory) {
  blocks.at(memory).cached = true;
}
