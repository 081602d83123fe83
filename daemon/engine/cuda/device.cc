#include "daemon/engine/cuda/device.h"

#include <algorithm>
#include <array>

namespace gradbus::engine::cuda {
namespace {

// This many groups can have kernels on a GPU at once. With NCCL's stream, their streams stay
// within the eight hardware queues that PrepareForCuda() asks for.
constexpr int kSharedStreams = 4;

}  // namespace

Device::Device(const gpu::Driver& driver, int ordinal, const Options& options)
    : context_(gpu::Context::Open(driver, ordinal)), module_(context_) {
  std::array<char, 256> name{};
  driver.Check(driver.cuDeviceGetName(name.data(), name.size() - 1, context_.device),
               "read a GPU's name");
  name_ = name.data();
  streams_.emplace_back(context_, module_, options.timeout).WarmUp();
  for (int i = 0; i < kSharedStreams; ++i) {
    spare_.push_back(&streams_.emplace_back(context_, module_, options.timeout));
  }
}

KernelStream* Device::Borrow(const plan::Tenant& tenant) {
  const auto ahead = [&](const plan::Tenant* other) { return shares_.Precedes(*other, tenant); };
  if (spare_.empty() || std::ranges::any_of(contenders_, ahead)) return nullptr;
  KernelStream* stream = spare_.back();
  spare_.pop_back();
  return stream;
}

void Device::AllocateNcclBuffer(uint64_t bytes) {
  const std::scoped_lock lock(allocating_);
  if (nccl_buffer_ != 0) return;
  const gpu::ContextScope scope(context_);
  context_.driver->Check(context_.driver->cuMemAlloc(&nccl_buffer_, bytes),
                         fmt::format("allocate {} bytes on {} for NCCL", bytes, context_.uuid));
}

void Device::Diagnose() {
  if (fault_) return;
  std::string cause = "a kernel did not finish in time";
  if (std::ranges::none_of(streams_, &KernelStream::stalled)) {
    // After a fault, every call in the context returns it.
    const gpu::ContextScope scope(context_);
    const CUresult result = context_.driver->cuStreamQuery(nccl_stream().stream());
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_NOT_READY) return;
    cause = context_.driver->Describe(result);
  }
  fault_.emplace(ErrorCode::kGpuFailed,
                 fmt::format("{} has failed in gradbusd ({}); only a new process can use it again, "
                             "so gradbusd exits once its other jobs have ended",
                             context_.uuid, cause));
}

}  // namespace gradbus::engine::cuda
