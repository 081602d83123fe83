#include "client/gpu/allocator_hooks.h"

#include <atomic>
#include <bit>
#include <mutex>

#include "client/gpu/call_redirection.h"
#include "client/gpu/exports.h"
#include "client/gpu/loaded_libraries.h"
#include "client/gpu/shareable_allocations.h"

namespace gradbus::client {
namespace {

// The runtime's functions return 0 on success.
using Malloc = int (*)(void**, size_t);
using Free = int (*)(void*);

std::mutex watch_mutex;
const CallRedirection* watched = nullptr;  // Never destroyed.
bool unmapping_watched = false;
std::atomic<Malloc> real_malloc = nullptr;
std::atomic<Free> real_free = nullptr;

// Runs `body` without letting an error reach the allocator, whose own call reports a failed GPU.
template <class Body>
void IgnoringErrors(Body body) noexcept {
  try {
    body();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

void BeforeFree(uintptr_t address, uint64_t bytes) {
  IgnoringErrors([&] {
    // A forked child has no GPU memory, so it returns here and never takes its parent's locks.
    if (!GpuPointer::At(address)) return;
    ForgetSharing(SharedBy::kAllocatorHooks, address);
    Exports::UnshareEverywhere({address, address + bytes}, /*synchronize=*/true);
  });
}

int MallocHook(void** memory, size_t bytes) {
  const int result = real_malloc.load()(memory, bytes);
  if (result == 0)
    IgnoringErrors(
        [&] { AllowSharing(SharedBy::kAllocatorHooks, std::bit_cast<uintptr_t>(*memory)); });
  return result;
}

int FreeHook(void* memory) {
  BeforeFree(std::bit_cast<uintptr_t>(memory), 1);
  return real_free.load()(memory);
}

CUresult UnmapHook(CUdeviceptr address, size_t bytes) {
  BeforeFree(address, bytes);
  return LoadedDriver()->cuMemUnmap(address, bytes);
}

}  // namespace

void WatchAllocator(const char* library) {
  const std::scoped_lock lock(watch_mutex);
  if (watched != nullptr) {
    if (watched->name() == library) return;
    Throw(ErrorCode::kUnsupported,
          "this process watches the allocator of {:?} already; call gradbus_share and "
          "gradbus_unshare for other memory",
          watched->name());
  }
  const CallRedirection calls(library);
  real_malloc = reinterpret_cast<Malloc>(calls.Imported("cudaMalloc"));
  real_free = reinterpret_cast<Free>(calls.Imported("cudaFree"));
  if (real_malloc == nullptr || real_free == nullptr) {
    Throw(ErrorCode::kUnsupported,
          "{:?} does not import cudaMalloc and cudaFree; link it to CUDA's shared runtime, or call "
          "gradbus_share and gradbus_unshare",
          calls.name());
  }
  // cudaFree is redirected first, so that nothing is shared whose free would go unseen.
  calls.RedirectImport("cudaFree", reinterpret_cast<void*>(&FreeHook));
  watched = new CallRedirection(calls);
  calls.RedirectImport("cudaMalloc", reinterpret_cast<void*>(&MallocHook));
}

void WatchUnmapping() {
  const std::scoped_lock lock(watch_mutex);
  if (watched == nullptr || unmapping_watched) return;
  // The library may have asked the dynamic linker or the driver, whose addresses can differ.
  const gpu::Driver& cu = *LoadedDriver();
  void* from_driver = nullptr;
  cu.cuGetProcAddress("cuMemUnmap", &from_driver, 12000, CU_GET_PROC_ADDRESS_DEFAULT, nullptr);
  for (void* unmap : {reinterpret_cast<void*>(cu.cuMemUnmap), from_driver}) {
    if (unmap == nullptr) continue;
    unmapping_watched |= watched->RedirectVariables(unmap, reinterpret_cast<void*>(&UnmapHook));
  }
}

}  // namespace gradbus::client
