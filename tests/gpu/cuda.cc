#include "tests/gpu/cuda.h"

#include <new>

#include "gpu/virtual_range.h"

namespace gradbus::test {

Cuda::Cuda(int ordinal) : context_(gpu::Context::Open(driver_, ordinal)) {
  void* library = dlopen(gpu::kDriverLibrary, RTLD_NOW);
  GRADBUS_TRAINER_FUNCTIONS(GRADBUS_FIND_FUNCTION)
  if (missing != nullptr) Throw(ErrorCode::kUnsupported, "the CUDA driver lacks {}", missing);
  void* pinned = nullptr;
  Check(driver_.cuMemHostAlloc(&pinned, sizeof(*resumed_), CU_MEMHOSTALLOC_DEVICEMAP));
  resumed_ = new (pinned) std::atomic<uint64_t>(0);
}

std::span<std::byte> Cuda::AllocateBytes(size_t bytes, Allocation kind) {
  CUdeviceptr address = 0;
  if (kind == Allocation::kPlain || kind == Allocation::kUnshared) {
    Check(driver_.cuMemAlloc(&address, bytes));
    if (kind == Allocation::kPlain && share) share(std::bit_cast<void*>(address));
  } else if (kind == Allocation::kPool) {
    Check(cuMemAllocAsync(&address, bytes, nullptr));
    Synchronize(nullptr);
  } else if (kind == Allocation::kManaged) {
    Check(cuMemAllocManaged(&address, bytes, CU_MEM_ATTACH_GLOBAL));
  } else {
    const uint64_t parts = (bytes + kPartBytes - 1) / kPartBytes;
    // One part more stays unmapped, so that nothing else can lie right behind.
    Check(driver_.cuMemAddressReserve(&address, (parts + 1) * kPartBytes, 0, 0, 0));
    for (uint64_t part = 0; part < parts; ++part) {
      MapPart(address + (part * kPartBytes), kind);
    }
  }
  return {std::bit_cast<std::byte*>(address), bytes};
}

void Cuda::MapPart(CUdeviceptr address, Allocation kind) {
  CUmemAllocationProp properties = gpu::ExportableMemory(context_);
  if (kind == Allocation::kPrivateVirtual)
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;
  if (kind == Allocation::kFabric) properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_FABRIC;
  CUmemGenericAllocationHandle handle = 0;
  Check(driver_.cuMemCreate(&handle, kPartBytes, &properties, 0));
  Check(driver_.cuMemMap(address, kPartBytes, 0, handle, 0));
  Check(driver_.cuMemRelease(handle));
  const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  Check(driver_.cuMemSetAccess(address, kPartBytes, &access, 1));
}

size_t Cuda::FreeBytes() const {
  size_t free = 0;
  size_t total = 0;
  Check(cuMemGetInfo(&free, &total));
  return free;
}

CUstream Cuda::NewStream() const {
  CUstream stream = nullptr;
  Check(driver_.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
  return stream;
}

void Cuda::Pause(CUstream stream) {
  CUdeviceptr address = 0;
  Check(driver_.cuMemHostGetDevicePointer(&address, resumed_, 0));
  Check(driver_.cuStreamWaitValue64(stream, address, ++pauses_, CU_STREAM_WAIT_VALUE_GEQ));
}

}  // namespace gradbus::test
