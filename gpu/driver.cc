#include "gpu/driver.h"

#include <bit>

namespace gradbus::gpu {

Driver::Driver(void* library) {
  GRADBUS_FIND_FUNCTION(cuMemcpyBatchAsync)
  missing = nullptr;
  GRADBUS_DRIVER_FUNCTIONS(GRADBUS_FIND_FUNCTION)
}

Driver Driver::Load() {
  void* library = dlopen(kDriverLibrary, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    Throw(ErrorCode::kUnsupported, "there is no CUDA driver ({})",
          dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread.
  }
  const Driver driver(library);
  driver.CheckComplete();
  if (const CUresult result = driver.cuInit(0); result != CUDA_SUCCESS) {
    Throw(ErrorCode::kUnsupported, "the CUDA driver does not start ({})", driver.Describe(result));
  }
  return driver;
}

void Driver::CheckComplete() const {
  if (missing == nullptr) return;
  Throw(ErrorCode::kUnsupported, "the CUDA driver lacks {}; upgrade it to one for CUDA 12 or later",
        missing);
}

std::string Driver::Describe(CUresult result) const {
  const char* name = nullptr;
  if (cuGetErrorName(result, &name) == CUDA_SUCCESS) return name;
  return fmt::format("CUDA error {}", static_cast<int>(result));
}

void Driver::Fail(CUresult result, std::string_view action) const {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    Throw(ErrorCode::kResourceExhausted, "cannot {}: {}; leave more of the GPU's memory free",
          action, Describe(result));
  }
  Throw(ErrorCode::kGpuFailed, "cannot {}: {}", action, Describe(result));
}

std::vector<GpuUuid> Driver::Uuids() const {
  int count = 0;
  Check(cuDeviceGetCount(&count), "count the GPUs");
  std::vector<GpuUuid> uuids;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    Check(cuDeviceGet(&device, ordinal), "find a GPU");
    uuids.push_back(UuidOf(device));
  }
  return uuids;
}

CUstream Driver::NewUrgentStream() const {
  // The driver clamps this to the highest priority that there is.
  constexpr int kUrgent = -100;
  CUstream stream = nullptr;
  Check(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, kUrgent), "create a stream");
  return stream;
}

GpuUuid Driver::UuidOf(CUdevice device) const {
  CUuuid uuid{};
  Check(cuDeviceGetUuid_v2(&uuid, device), "read a GPU's UUID");
  return std::bit_cast<GpuUuid>(uuid);
}

Context Context::Open(const Driver& driver, int ordinal) {
  Context context = {.driver = &driver, .ordinal = ordinal};
  driver.Check(driver.cuDeviceGet(&context.device, ordinal), "find a GPU");
  context.uuid = driver.UuidOf(context.device);
  const CUresult result = driver.cuDevicePrimaryCtxRetain(&context.handle, context.device);
  if (result == CUDA_ERROR_DEVICE_UNAVAILABLE) {
    Throw(ErrorCode::kUnsupported,
          "{} admits one process at a time; set its compute mode to DEFAULT, or run MPS",
          context.uuid);
  }
  driver.Check(result, fmt::format("open {}", context.uuid));
  return context;
}

}  // namespace gradbus::gpu
