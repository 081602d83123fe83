// The entry points of the kernels. kernel_body.h does their work.
#include "daemon/engine/cuda/kernels/kernel_list.h"

namespace gradbus::engine::cuda {

constexpr uint32_t kWarpThreads = 32;
constexpr uint32_t kBlockWarps = kBlockThreads / kWarpThreads;

// Leaves the sum in the warp's first thread. The order of the additions is fixed.
GRADBUS_KERNEL_CODE KernelStats SumOverWarp(KernelStats stats) {
  constexpr uint32_t kEveryThread = 0xFFFFFFFF;
  for (uint32_t distance = kWarpThreads / 2; distance != 0; distance /= 2) {
    stats += {__shfl_down_sync(kEveryThread, stats.sum_of_squares, distance),
              __shfl_down_sync(kEveryThread, stats.nonfinite_count, distance),
              __shfl_down_sync(kEveryThread, stats.nonfinite_low, distance),
              __shfl_down_sync(kEveryThread, stats.nonfinite_high, distance)};
  }
  return stats;
}

template <class Kernel>
GRADBUS_KERNEL_CODE void RunBlock(const Launch& launch) {
  // Shared memory takes no type with a constructor.
  __shared__ Words<KernelStats> warps[kBlockWarps];
  const KernelStats mine =
      SumOverWarp(RunThread<Kernel>(launch, blockIdx.x, gridDim.x, threadIdx.x));
  if (threadIdx.x % kWarpThreads == 0) {
    warps[threadIdx.x / kWarpThreads] = std::bit_cast<Words<KernelStats>>(mine);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  KernelStats total;
  for (const Words<KernelStats>& warp : warps) total += std::bit_cast<KernelStats>(warp);
  StoreBlockStats(launch, blockIdx.x, total);
}

#define GRADBUS_DEFINE_KERNEL(symbol, ...)                                              \
  extern "C" __global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor) \
      symbol(const __grid_constant__ Launch launch) {                                   \
    RunBlock<__VA_ARGS__>(launch);                                                      \
  }
GRADBUS_KERNELS(GRADBUS_DEFINE_KERNEL)

}  // namespace gradbus::engine::cuda
