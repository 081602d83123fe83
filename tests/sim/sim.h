// What the parts of the simulation share.
//
// $GRADBUS_SIM_DIR is the machine: its files are the memory of four GPUs, and a test injects a
// fault by creating a file of that fault's name there. Device addresses have a bit set that makes
// the host crash on them. Streams are threads that run their work late and in order.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

struct CUctx_st {  // NOLINT(readability-identifier-naming): cuda.h names it.
  int gpu = 0;     // Its number on the machine, whatever this process may see.
  int ordinal = 0;
  std::atomic<CUresult> fault = CUDA_SUCCESS;  // It is final.
  std::mutex mutex;
  std::vector<CUstream> streams;  // The first is the default stream.
};

namespace gradbus::sim {

std::string PathOf(const std::string& name);

// True once for each time that a test created the file.
bool Injected(const std::string& name);
// True while the file exists. It then creates NAME.reached for the test to wait for.
bool Held(const std::string& name);

bool Initialized();
// Null if the thread has none.
CUcontext CurrentContext();
// Whether a call that needs a context may go ahead.
CUresult CheckContext();
// The machine's number for a device of this process's; -1 if there is none.
int GpuOf(int ordinal);

// Where the host sees memory that `context` may touch. Otherwise null, and the context has faulted.
std::byte* Reach(CUcontext context, CUdeviceptr address, uint64_t bytes);
bool IsReachable(CUcontext context, CUdeviceptr address, uint64_t bytes);

// The stream calls `work` until it returns true.
CUresult Enqueue(CUstream stream, std::function<bool(CUcontext)> work);
CUstream NewStream(CUcontext context);

}  // namespace gradbus::sim

#define SIM_TRY(call)                                                             \
  do {                                                                            \
    if (const CUresult failure = (call); failure != CUDA_SUCCESS) return failure; \
  } while (false)
