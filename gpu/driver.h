// The table of the CUDA driver's functions. Every call that gradbus makes into CUDA goes through
// it.
#pragma once

#include <cuda.h>

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/gpu.h"
#include "base/symbols.h"

#define GRADBUS_DRIVER_FUNCTIONS(X)         \
  X(cuCtxEnablePeerAccess)                  \
  X(cuCtxPopCurrent)                        \
  X(cuCtxPushCurrent)                       \
  X(cuCtxSynchronize)                       \
  X(cuDeviceCanAccessPeer)                  \
  X(cuDeviceGet)                            \
  X(cuDeviceGetAttribute)                   \
  X(cuDeviceGetCount)                       \
  X(cuDeviceGetName)                        \
  X(cuDeviceGetUuid_v2)                     \
  X(cuDevicePrimaryCtxRetain)               \
  X(cuEventCreate)                          \
  X(cuEventDestroy)                         \
  X(cuEventQuery)                           \
  X(cuEventRecord)                          \
  X(cuEventRecordWithFlags)                 \
  X(cuEventSynchronize)                     \
  X(cuGetErrorName)                         \
  X(cuGetProcAddress)                       \
  X(cuGraphRetainUserObject)                \
  X(cuInit)                                 \
  X(cuIpcCloseMemHandle)                    \
  X(cuIpcGetMemHandle)                      \
  X(cuIpcOpenMemHandle)                     \
  X(cuLaunchHostFunc)                       \
  X(cuLaunchKernel)                         \
  X(cuMemAddressFree)                       \
  X(cuMemAddressReserve)                    \
  X(cuMemAlloc)                             \
  X(cuMemCreate)                            \
  X(cuMemExportToShareableHandle)           \
  X(cuMemFree)                              \
  X(cuMemGetAddressRange)                   \
  X(cuMemGetAllocationGranularity)          \
  X(cuMemGetAllocationPropertiesFromHandle) \
  X(cuMemHostAlloc)                         \
  X(cuMemHostGetDevicePointer)              \
  X(cuMemHostRegister)                      \
  X(cuMemHostUnregister)                    \
  X(cuMemImportFromShareableHandle)         \
  X(cuMemMap)                               \
  X(cuMemRelease)                           \
  X(cuMemRetainAllocationHandle)            \
  X(cuMemSetAccess)                         \
  X(cuMemUnmap)                             \
  X(cuMemcpyDtoDAsync)                      \
  X(cuMemcpyDtoH)                           \
  X(cuMemcpyDtoHAsync)                      \
  X(cuMemcpyHtoD)                           \
  X(cuMemcpyHtoDAsync)                      \
  X(cuMemcpyPeerAsync)                      \
  X(cuModuleGetFunction)                    \
  X(cuModuleLoadData)                       \
  X(cuPointerGetAttribute)                  \
  X(cuPointerGetAttributes)                 \
  X(cuStreamCreateWithPriority)             \
  X(cuStreamDestroy)                        \
  X(cuStreamGetCaptureInfo)                 \
  X(cuStreamGetCtx)                         \
  X(cuStreamIsCapturing)                    \
  X(cuStreamQuery)                          \
  X(cuStreamSynchronize)                    \
  X(cuStreamWaitEvent)                      \
  X(cuStreamWaitValue64)                    \
  X(cuStreamWriteValue64)                   \
  X(cuThreadExchangeStreamCaptureMode)      \
  X(cuUserObjectCreate)

namespace gradbus::gpu {

inline constexpr const char* kDriverLibrary = "libcuda.so.1";

// The loaded CUDA driver, which is never unloaded. Any thread may call it.
struct Driver : Symbols {
  // Looks the functions up in `library`, a handle from dlopen().
  explicit Driver(void* library);

  // Loads and initializes the driver, or throws why this machine cannot.
  static Driver Load();

  // Throws if the driver lacks a function of the table.
  void CheckComplete() const;

  // Throws if a call failed while trying to do `action`.
  void Check(CUresult result, std::string_view action) const {
    if (result != CUDA_SUCCESS) Fail(result, action);
  }
  std::string Describe(CUresult result) const;

  // Returns the UUIDs of the GPUs that this process sees, by ordinal.
  std::vector<GpuUuid> Uuids() const;
  GpuUuid UuidOf(CUdevice device) const;
  // Creates a stream in the current context that has the highest priority, and does not wait for
  // the default stream.
  CUstream NewUrgentStream() const;

  GRADBUS_DRIVER_FUNCTIONS(GRADBUS_DECLARE_FUNCTION)
  GRADBUS_DECLARE_FUNCTION(cuMemcpyBatchAsync)  // It is null before CUDA 12.8.

 private:
  [[noreturn]] void Fail(CUresult result, std::string_view action) const;
};

// A GPU's primary context, which the CUDA runtime, the frameworks and NCCL all use.
struct Context {
  // Retains the GPU's primary context for the life of the process.
  static Context Open(const Driver& driver, int ordinal);

  const Driver* driver = nullptr;
  int ordinal = 0;
  CUdevice device = 0;
  CUcontext handle = nullptr;
  GpuUuid uuid{};
};

// Makes a context the calling thread's, and leaves the thread as it found it. If that fails, so do
// the calls in its scope.
class ContextScope {
 public:
  explicit ContextScope(const Context& context)
      : driver_(*context.driver),
        pushed_(driver_.cuCtxPushCurrent(context.handle) == CUDA_SUCCESS) {}
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped = nullptr;
    if (pushed_) driver_.cuCtxPopCurrent(&popped);
  }

 private:
  const Driver& driver_;
  const bool pushed_;
};

// Lets the calling thread query events while another thread captures a CUDA graph. Without it such
// a call fails, and spoils the capture.
class RelaxedCaptureScope {
 public:
  explicit RelaxedCaptureScope(const Driver& driver) : driver_(driver) { Exchange(); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { Exchange(); }

 private:
  void Exchange() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace gradbus::gpu
