// The two calls of CUDA's runtime that a caching allocator makes.
#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <bit>

#include "tests/sim/sim.h"

// The runtime numbers these errors as the driver does.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return static_cast<cudaError_t>(cuMemAlloc(reinterpret_cast<CUdeviceptr*>(memory), bytes));
}

cudaError_t cudaFree(void* memory) {
  return static_cast<cudaError_t>(cuMemFree(std::bit_cast<CUdeviceptr>(memory)));
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
