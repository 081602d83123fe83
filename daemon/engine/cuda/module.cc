#include "daemon/engine/cuda/module.h"

extern "C" const std::byte gradbus_cuda_module;  // The first of many; see module.S.

namespace gradbus::engine::cuda {

Module::Module(const gpu::Context& context) {
  const gpu::Driver& cu = *context.driver;
  const gpu::ContextScope scope(context);
  CUmodule module = nullptr;
  const CUresult loaded = cu.cuModuleLoadData(&module, &gradbus_cuda_module);
  if (loaded == CUDA_ERROR_NO_BINARY_FOR_GPU) {
    Throw(ErrorCode::kUnsupported, "{} is too old; gradbus needs compute capability 8.0 or later",
          context.uuid);
  }
  if (loaded == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
    Throw(ErrorCode::kUnsupported,
          "gradbus has no machine code for {}, and the driver is too old to compile its kernels; "
          "upgrade the driver to one for CUDA {}.{} or later",
          context.uuid, CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10);
  }
  cu.Check(loaded, "load the kernels");
  for (size_t i = 0; i < kKernels.size(); ++i) {
    cu.Check(cu.cuModuleGetFunction(&functions.at(i), module, kKernels.at(i).symbol),
             "load a kernel");
  }
  int multiprocessors = 0;
  cu.Check(cu.cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                                   context.device),
           "count a GPU's multiprocessors");
  resident_blocks = multiprocessors * kBlocksPerMultiprocessor;
}

}  // namespace gradbus::engine::cuda
