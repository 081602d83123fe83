#pragma once

#include <array>
#include <cstdint>

#include "daemon/engine/cuda/kernels/kernel_list.h"
#include "gpu/driver.h"

namespace gradbus::engine::cuda {

// The kernels, loaded on one GPU.
struct Module {
  explicit Module(const gpu::Context& context);

  std::array<CUfunction, kKernels.size()> functions{};
  uint32_t resident_blocks = 0;
};

}  // namespace gradbus::engine::cuda
