// Modules and launches. Every thread of every block runs the real kernels' body, on the CPU.
#include <bit>
#include <chrono>
#include <cstring>
#include <string_view>
#include <utility>

#include "daemon/engine/cuda/kernels/kernel_list.h"
#include "tests/sim/sim.h"

namespace cuda = gradbus::engine::cuda;

// NOLINTBEGIN(readability-identifier-naming): cuda.h names these.
struct CUfunc_st {
  std::string_view symbol;
  cuda::KernelStats (*run_thread)(const cuda::Launch&, uint32_t, uint32_t, uint32_t);
};

// How a fat binary begins.
struct CUmod_st {
  uint32_t magic;
  uint16_t version;
  uint16_t header_bytes;
  uint64_t bytes;
};
// NOLINTEND(readability-identifier-naming)

namespace gradbus::sim {
namespace {

#define SIM_FUNCTION(symbol, ...) CUfunc_st{#symbol, &cuda::RunThread<__VA_ARGS__>},
using namespace gradbus::engine::cuda;  // NOLINT(google-build-using-namespace)
constinit std::array functions = {GRADBUS_KERNELS(SIM_FUNCTION)};

// Replaces each device address by the host's. Returns false if the kernel would stray.
bool Translate(CUcontext context, Launch& launch, uint32_t blocks) {
  const auto translate = [context](uint64_t& address, uint64_t bytes) {
    if (CUcontext owner = OwnerOf(address); owner != nullptr && owner != context)
      Record("pointer", owner->gpu, context->gpu, bytes);
    address = std::bit_cast<uint64_t>(Reach(context, address, bytes));
  };
  translate(launch.block_stats, blocks * sizeof(KernelStats));
  for (size_t s = 0; s < launch.pieces; ++s) {
    uint64_t* piece = &launch.words.at(s * launch.stride());
    for (uint32_t i = 0; i < launch.operands.addresses(); ++i) {
      DataType type = launch.arithmetic.output_type;
      if (i < launch.operands.sources + launch.operands.accumulators)
        type = launch.arithmetic.accumulator_type;
      if (i < launch.operands.sources) type = launch.arithmetic.input_type;
      translate(piece[kAddresses + i], piece[kCount] * SizeOf(type));
    }
  }
  return context->fault == CUDA_SUCCESS;
}

void RunGrid(CUcontext context, CUfunction function, Launch launch, uint32_t blocks) {
  if (Injected("kernel-fault")) context->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
  if (!Translate(context, launch, blocks)) return;
  // Backwards, since no order is promised.
  for (uint32_t block = blocks; block-- > 0;) {
    KernelStats stats;
    for (uint32_t thread = kBlockThreads; thread-- > 0;) {
      stats += function->run_thread(launch, block, blocks, thread);
    }
    StoreBlockStats(launch, block, stats);
  }
}

// Whether the fat binary has machine code for that compute capability.
bool HasMachineCode(CUmodule module, uint32_t capability) {
  struct Entry {
    uint16_t kind;  // 1 is PTX, and 2 machine code.
    uint16_t version;
    uint32_t header_bytes;
    uint64_t bytes;
    std::array<uint32_t, 3> unread;
    uint32_t capability;
  } entry{};
  const auto* entries = reinterpret_cast<const std::byte*>(module) + module->header_bytes;
  for (uint64_t at = 0; at < module->bytes; at += entry.header_bytes + entry.bytes) {
    std::memcpy(&entry, entries + at, sizeof(entry));
    if (entry.kind == 2 && entry.capability == capability) return true;
  }
  return false;
}

void RecordLaunch(CUcontext context) {
  const auto now =
      std::chrono::steady_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  const std::scoped_lock lock(context->mutex);
  const uint64_t polls = event_polls;
  if (std::exchange(context->polls_at_launch, polls) != polls)
    Record("batch", context->gpu, context->gpu, now);
  Record("kernel", context->gpu, context->gpu, now);
}

bool IsFirstLaunch(CUcontext context, CUfunction function) {
  const std::scoped_lock lock(context->mutex);
  return context->launched.insert(function).second;
}

}  // namespace
}  // namespace gradbus::sim

using namespace gradbus::sim;  // NOLINT(google-build-using-namespace)

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  SIM_TRY(CheckContext());
  *module = static_cast<CUmodule>(const_cast<void*>(image));
  if ((*module)->magic != 0xBA55ED50) return CUDA_ERROR_INVALID_IMAGE;
  // The GPU is of that generation, and its driver is older than the compiler of the PTX.
  for (const uint32_t capability : {80, 90, 100, 120}) {
    if (Held("sm_" + std::to_string(capability)) && !HasMachineCode(*module, capability)) {
      return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    }
  }
  return Drain(CurrentContext());
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  // The compiled module must have it too.
  const std::string section = std::string(".text.") + name + '\0';
  if (memmem(module, module->bytes, section.data(), section.size()) == nullptr) {
    return CUDA_ERROR_NOT_FOUND;
  }
  *function = std::ranges::find(functions, name, &CUfunc_st::symbol);
  return *function == functions.end() ? CUDA_ERROR_NOT_FOUND : CheckContext();
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned /*shared*/,
                        CUstream stream, void** parameters, void** /*extra*/) {
  if (blocks == 0 || grid_y * grid_z * block_y * block_z != 1 || threads != cuda::kBlockThreads) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  SIM_TRY(CheckContext());
  BlockWhileHeld("hold-launch-call");
  if (IsFirstLaunch(CurrentContext(), function)) SIM_TRY(Drain(CurrentContext()));
  RecordLaunch(CurrentContext());
  return Enqueue(stream,
                 [=, launch = *static_cast<cuda::Launch*>(parameters[0])](CUcontext context) {
                   if (Held("hold-kernels")) return false;
                   RunGrid(context, function, launch, blocks);
                   return true;
                 });
}
