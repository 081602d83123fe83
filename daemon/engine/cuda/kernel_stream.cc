#include "daemon/engine/cuda/kernel_stream.h"

#include <sched.h>

#include <algorithm>
#include <numeric>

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

KernelStream::KernelStream(const gpu::Context& context, const Module& module, Milliseconds timeout)
    : context_(context), module_(module), timeout_(timeout) {
  const gpu::Driver& cu = *context_.driver;
  const gpu::ContextScope scope(context_);
  stream_ = cu.NewUrgentStream();
  cu.Check(cu.cuEventCreate(&ended_, CU_EVENT_DISABLE_TIMING), "create an event");
  void* memory = nullptr;
  cu.Check(cu.cuMemHostAlloc(&memory, module_.resident_blocks * sizeof(KernelStats),
                             CU_MEMHOSTALLOC_DEVICEMAP),
           "allocate pinned memory");
  block_stats_ = static_cast<KernelStats*>(memory);
  CUdeviceptr address = 0;
  cu.Check(cu.cuMemHostGetDevicePointer(&address, memory, 0), "map pinned memory");
  launch_.block_stats = address;
}

void KernelStream::WarmUp() {
  for (CUfunction function : module_.functions) LaunchKernel(function, 1);
  const gpu::ContextScope scope(context_);
  context_.driver->Check(context_.driver->cuStreamSynchronize(stream_), "run a kernel");
}

void KernelStream::LaunchKernel(CUfunction function, uint32_t blocks) {
  const gpu::Driver& cu = *context_.driver;
  const gpu::ContextScope scope(context_);
  void* parameter = &launch_;
  cu.Check(cu.cuLaunchKernel(function, blocks, 1, 1, kBlockThreads, 1, 1, 0, stream_, &parameter,
                             nullptr),
           "launch a kernel");
}

void KernelStream::Begin(const Arithmetic& arithmetic) {
  state_ = State::kOpen;
  traffic_ = 0;
  launch_.arithmetic = arithmetic;
  launch_.pieces = 0;
  launch_.tiles = 0;
  launch_.kept_stats = 0;
}

void KernelStream::Add(const KernelPiece& piece) {
  if (piece.operands != launch_.operands ||
      size_t{launch_.pieces + 1} * launch_.stride() > launch_.words.size()) {
    Flush();
  }
  launch_.operands = piece.operands;
  traffic_ += static_cast<double>(piece.count) * piece.addresses.size() *
              SizeOf(launch_.arithmetic.input_type);
  const uint32_t tile =
      kKernels.at(ChooseKernel(launch_.arithmetic, launch_.operands)).tile_elements;
  launch_.tiles += (piece.count + tile - 1) / tile;
  const CUdeviceptr low_bits =
      std::reduce(piece.addresses.begin(), piece.addresses.end(), CUdeviceptr{0}, std::bit_or());
  uint64_t* words = &launch_.words.at(size_t{launch_.pieces++} * launch_.stride());
  words[kEndTile] = launch_.tiles;
  words[kCount] = piece.count;
  words[kFirstSource] = piece.first_source;
  words[kFlags] = (piece.measured ? kMeasured : 0) | (low_bits % kVectorBytes == 0 ? kAligned : 0);
  std::ranges::copy(piece.addresses, words + kAddresses);
}

void KernelStream::Flush() {
  if (launch_.tiles != 0) {
    const uint32_t blocks = std::min<uint64_t>(launch_.tiles, module_.resident_blocks);
    LaunchKernel(module_.functions.at(ChooseKernel(launch_.arithmetic, launch_.operands)), blocks);
    launch_.kept_stats = std::max(launch_.kept_stats, blocks);
  }
  launch_.pieces = 0;
  launch_.tiles = 0;
}

void KernelStream::End() {
  Flush();
  const gpu::ContextScope scope(context_);
  context_.driver->Check(context_.driver->cuEventRecord(ended_, stream_), "record an event");
  state_ = State::kEnded;
  deadline_ = Clock::now() + timeout_;
}

std::optional<KernelStats> KernelStream::TryFinish() {
  const gpu::ContextScope scope(context_);
  // Read first, so that a pause of this process is not blamed on the GPU.
  const Time now = Clock::now();
  const CUresult result = context_.driver->cuEventQuery(ended_);
  if (result == CUDA_ERROR_NOT_READY) {
    if (now < deadline_) return std::nullopt;
    stalled_ = true;
    Throw(ErrorCode::kGpuFailed, "a kernel did not finish within {} s", Seconds(timeout_));
  }
  state_ = State::kIdle;
  context_.driver->Check(result, "run a kernel");
  KernelStats total;
  for (const KernelStats& block : std::span(block_stats_, launch_.kept_stats)) total += block;
  return total;
}

void KernelStream::Drain() {
  try {
    launch_.tiles = 0;
    if (state_ == State::kOpen) End();
    while (state_ == State::kEnded && !TryFinish()) sched_yield();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the GPU's next user finds it failed.
  }
  state_ = State::kIdle;
}

}  // namespace gradbus::engine::cuda
