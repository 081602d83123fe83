// Copies within a GPU, between GPUs, and to and from the host.
#include <cstring>

#include "tests/sim/sim.h"

namespace gradbus::sim {
namespace {

struct CopyEnd {
  CUcontext context;  // That in which the address is valid.
  CUdeviceptr address;
};

CUresult EnqueueCopy(CopyEnd to, CopyEnd from, size_t bytes, CUstream stream) {
  if (!IsReachable(to.context, to.address, bytes) ||
      !IsReachable(from.context, from.address, bytes))
    return CUDA_ERROR_INVALID_VALUE;
  Record("copy", OwnerOf(from.address)->gpu, OwnerOf(to.address)->gpu, bytes);
  return Enqueue(stream, [=](CUcontext /*context*/) {
    if (Held("hold-copies")) return false;
    std::byte* target = Reach(to.context, to.address, bytes);
    const std::byte* source = Reach(from.context, from.address, bytes);
    if (target != nullptr && source != nullptr) std::memcpy(target, source, bytes);
    return true;
  });
}

}  // namespace
}  // namespace gradbus::sim

using namespace gradbus::sim;  // NOLINT(google-build-using-namespace)

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  SIM_TRY(CheckContext());
  return EnqueueCopy({CurrentContext(), to}, {CurrentContext(), from}, bytes, stream);
}

// It needs no peer access, since the driver would go through the host.
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t bytes, CUstream stream) {
  SIM_TRY(CheckContext());
  return EnqueueCopy({to_context, to}, {from_context, from}, bytes, stream);
}

// NOLINTBEGIN(readability-non-const-parameter): cuda.h has these types.
CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* bytes, size_t count,
                            CUmemcpyAttributes* attributes, size_t* first, size_t attribute_count,
                            size_t* /*failed*/, CUstream stream) {
  if (attribute_count != 1 || *first != 0 || stream == nullptr ||
      attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  // Backwards, since no order is promised.
  while (count-- > 0) SIM_TRY(cuMemcpyDtoDAsync(to[count], from[count], bytes[count], stream));
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-non-const-parameter)

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  SIM_TRY(CheckContext());
  if (!IsReachable(CurrentContext(), to, bytes)) return CUDA_ERROR_INVALID_VALUE;
  return Enqueue(stream, [=](CUcontext context) {
    if (std::byte* target = Reach(context, to, bytes)) std::memcpy(target, from, bytes);
    return true;
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  SIM_TRY(CheckContext());
  if (!IsReachable(CurrentContext(), from, bytes)) return CUDA_ERROR_INVALID_VALUE;
  return Enqueue(stream, [=](CUcontext context) {
    if (const std::byte* source = Reach(context, from, bytes)) std::memcpy(to, source, bytes);
    return true;
  });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  SIM_TRY(cuStreamSynchronize(nullptr));
  if (!IsReachable(CurrentContext(), to, bytes)) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(Reach(CurrentContext(), to, bytes), from, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  SIM_TRY(cuStreamSynchronize(nullptr));
  if (!IsReachable(CurrentContext(), from, bytes)) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(to, Reach(CurrentContext(), from, bytes), bytes);
  return CUDA_SUCCESS;
}
