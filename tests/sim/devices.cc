// Devices, contexts, and the files that inject faults.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string_view>
#include <thread>

#include "tests/sim/sim.h"

namespace gradbus::sim {
namespace {

constexpr int kGpus = 8;

std::atomic<pid_t> initialized_in = 0;

// Never destroyed, since streams run until the process ends.
std::vector<CUctx_st>& Contexts() {
  static auto* const contexts = [] {
    const char* visible = secure_getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream list(visible != nullptr ? visible : "0,1,2,3,4,5,6,7");
    // "MIG-2" is an instance of GPU 2, which a process sees only if it names it.
    const bool mig = list.view().starts_with("MIG-");
    if (mig) list.ignore(4);
    std::vector<int> gpus;
    for (int gpu = 0; list >> gpu && gpu < kGpus; list.ignore()) gpus.push_back(gpu);
    auto* made = new std::vector<CUctx_st>(gpus.size());
    for (size_t i = 0; i < gpus.size(); ++i) {
      (*made)[i].gpu = gpus[i];
      (*made)[i].mig = mig;
      (*made)[i].ordinal = static_cast<int>(i);
    }
    return made;
  }();
  return *contexts;
}

thread_local std::array<CUcontext, 8> stack;
thread_local size_t depth = 0;

CUresult CheckDevice(CUdevice device) {
  if (!Initialized()) return CUDA_ERROR_NOT_INITIALIZED;
  return ContextOf(device) == nullptr ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

}  // namespace

std::string PathOf(const std::string& name) {
  const char* folder = secure_getenv("GRADBUS_SIM_DIR");
  if (folder == nullptr) std::abort();
  return std::string(folder) + "/" + name;
}

void Report(const std::string& name, const std::string& line) {
  std::ofstream(PathOf(name), std::ios::app) << line + "\n";
}

void Record(const char* what, int from, int to, uint64_t amount) {
  if (access(PathOf("record").c_str(), F_OK) != 0) return;
  Report("activity", (std::ostringstream()
                      << getpid() << ' ' << what << ' ' << from << ' ' << to << ' ' << amount)
                         .str());
}

bool Injected(const std::string& name) { return unlink(PathOf(name).c_str()) == 0; }

bool Held(const std::string& name) {
  if (access(PathOf(name).c_str(), F_OK) != 0) return false;
  close(creat(PathOf(name + ".reached").c_str(), 0600));
  return true;
}

void BlockWhileHeld(const std::string& name) {
  while (Held(name)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

// A fork of a process that uses CUDA cannot use it.
bool Initialized() { return initialized_in == getpid(); }

CUcontext CurrentContext() { return depth == 0 ? nullptr : stack.at(depth - 1); }

CUresult CheckContext() {
  if (!Initialized()) return CUDA_ERROR_NOT_INITIALIZED;
  return depth == 0 ? CUDA_ERROR_INVALID_CONTEXT : CurrentContext()->fault.load();
}

CUcontext ContextOf(int ordinal) {
  return ordinal >= 0 && static_cast<size_t>(ordinal) < Contexts().size() ? &Contexts()[ordinal]
                                                                          : nullptr;
}

}  // namespace gradbus::sim

using namespace gradbus::sim;  // NOLINT(google-build-using-namespace)

CUresult cuInit(unsigned /*flags*/) {
  if (Contexts().empty()) return CUDA_ERROR_NO_DEVICE;
  pid_t nobody = 0;
  initialized_in.compare_exchange_strong(nobody, getpid());
  return Initialized() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuGetProcAddress(const char* symbol, void** function, int /*version*/,
                          cuuint64_t /*flags*/, CUdriverProcAddressQueryResult* /*status*/) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (symbol + std::string("_v2")).c_str());
  if (*function == nullptr) *function = dlsym(self, symbol);
  return CUDA_SUCCESS;
}

// NVML, of which NCCL and `gradbus doctor` need only that it starts.
// NOLINTBEGIN(readability-identifier-naming): nvml.h names these.
extern "C" [[gnu::visibility("default")]] int nvmlInit_v2() { return Held("no-nvml") ? 9 : 0; }
extern "C" [[gnu::visibility("default")]] int nvmlShutdown() { return 0; }
// NOLINTEND(readability-identifier-naming)

CUresult cuGetErrorName(CUresult error, const char** name) {
#define SIM_NAME(code) \
  case code:           \
    *name = #code;     \
    return CUDA_SUCCESS
  switch (error) {
    SIM_NAME(CUDA_ERROR_ALREADY_MAPPED);
    SIM_NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    SIM_NAME(CUDA_ERROR_INVALID_CONTEXT);
    SIM_NAME(CUDA_ERROR_INVALID_VALUE);
    SIM_NAME(CUDA_ERROR_NO_DEVICE);
    SIM_NAME(CUDA_ERROR_NOT_INITIALIZED);
    SIM_NAME(CUDA_ERROR_NOT_PERMITTED);
    SIM_NAME(CUDA_ERROR_OUT_OF_MEMORY);
    SIM_NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    SIM_NAME(CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(Contexts().size());
  return CheckDevice(0);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CheckDevice(ordinal);
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "Simulated GPU");
  return CheckDevice(device);
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  SIM_TRY(CheckDevice(device));
  std::memset(uuid, (ContextOf(device)->mig ? 0xB0 : 0xA0) + ContextOf(device)->gpu, sizeof(*uuid));
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  SIM_TRY(CheckDevice(peer));
  // With the first fault, only GPUs 0 and 1, 2 and 3, and so on reach each other.
  const bool apart = (device / 2 != peer / 2 && Held("peers-in-pairs")) || Held("no-peer-access");
  *can = device != peer && !apart ? 1 : 0;
  return CheckDevice(device);
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned /*flags*/) {
  SIM_TRY(CheckContext());
  int can = 0;
  SIM_TRY(cuDeviceCanAccessPeer(&can, CurrentContext()->ordinal, peer->ordinal));
  if (can == 0) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  const uint32_t bit = 1U << peer->ordinal;
  return (CurrentContext()->peers.fetch_or(bit) & bit) != 0 ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
                                                            : CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute != CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return CUDA_ERROR_INVALID_VALUE;
  *value = 2;  // So few that blocks take several tiles each.
  return CheckDevice(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  SIM_TRY(CheckDevice(device));
  *context = &Contexts()[device];
  static std::array<std::once_flag, kGpus> opened;
  std::call_once(opened.at(device), NewStream, *context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (!Initialized()) return CUDA_ERROR_NOT_INITIALIZED;
  stack.at(depth++) = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  *context = stack.at(--depth);
  return CUDA_SUCCESS;
}
