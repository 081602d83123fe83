#include "daemon/engine/cuda/device.h"

#include <algorithm>
#include <array>

namespace gradbus::engine::cuda {

Device::Device(const gpu::Driver& driver, int ordinal, const Options& options, DriverTasks& tasks)
    : context_(gpu::Context::Open(driver, ordinal)),
      kernels_(context_, options.timeout),
      copy_streams_{Stream(context_, options.timeout), Stream(context_, options.timeout),
                    Stream(context_, options.timeout)},
      nccl_stream_(context_, options.timeout),
      copy_buffer_(context_, tasks, options.copy_buffer_bytes, "for gpu-buffer-size"),
      nccl_buffer_(context_, tasks, options.nccl_buffer_bytes, "for NCCL") {
  std::array<char, 256> name{};
  driver.Check(driver.cuDeviceGetName(name.data(), name.size() - 1, context_.device),
               "read a GPU's name");
  name_ = name.data();
}

void Device::Diagnose() {
  if (fault_) return;
  std::string cause = "a kernel or a copy did not finish in time";
  if (!kernels_.stream().stalled() && std::ranges::none_of(copy_streams_, &Stream::stalled)) {
    // After a fault, every call in the context returns it.
    const gpu::ContextScope scope(context_);
    const CUresult result = context_.driver->cuStreamQuery(nccl_stream());
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_NOT_READY) return;
    cause = context_.driver->Describe(result);
  }
  fault_.emplace(ErrorCode::kGpuFailed,
                 fmt::format("{} has failed in gradbusd ({}); only a new process can use it again, "
                             "so gradbusd exits once its other jobs have ended",
                             context_.uuid, cause));
}

}  // namespace gradbus::engine::cuda
