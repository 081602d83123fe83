// What the parts of the simulation share.
//
// $GRADBUS_SIM_DIR is the machine: its files are the memory of eight GPUs, and a test injects a
// fault by creating a file of that fault's name there. Device addresses have a bit set that makes
// the host crash on them.
//
// Where NVIDIA's documents allow the driver to be harsh, the simulation always is:
//   - A context's streams share four hardware queues, or $CUDA_DEVICE_MAX_CONNECTIONS. Each runs
//     its work late and in order, so one stream's wait holds up the others of its queue.
//   - Freeing, unmapping, unregistering, loading a module, a kernel's first launch and aborting a
//     communicator wait until the device is idle.
//   - Memory that its owner has freed stays in use until every importer has closed it.
//   - A GPU reaches another's memory only once that was enabled, and a mapping's only if it was
//   opened
//     to that GPU.
//   - What CUDA calls undefined creates the file "undefined-behaviour", which fails the test.
//
// While the file "record" exists, each process appends its kernels, copies, waits and NCCL calls to
// the file "activity"; see Record().
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace gradbus::sim {
struct HardwareQueue;
}  // namespace gradbus::sim

struct CUctx_st {  // NOLINT(readability-identifier-naming): cuda.h names it.
  int gpu = 0;     // Its number on the machine, whatever this process may see.
  int ordinal = 0;
  bool mig = false;                            // It is a MIG instance of that GPU.
  std::atomic<uint32_t> peers = 0;             // A bit for each ordinal whose memory it may use.
  std::atomic<CUresult> fault = CUDA_SUCCESS;  // It is final.

  std::mutex mutex;  // Guards what follows, and the state of the streams and queues.
  std::condition_variable progressed;
  std::vector<CUstream> streams;  // The first is the default stream.
  std::vector<gradbus::sim::HardwareQueue*> queues;
  std::set<CUfunction> launched;
  uint64_t polls_at_launch = UINT64_MAX;
};

namespace gradbus::sim {

std::string PathOf(const std::string& name);
// Appends a line to that file, for the test to read.
void Report(const std::string& name, const std::string& line);

// Adds the line "PID WHAT FROM TO AMOUNT" to the activity, where FROM and TO are GPUs of the
// machine. The amount of a "kernel" or a "batch" is the time in microseconds, and any other is in
// bytes.
void Record(const char* what, int from, int to, uint64_t amount);
// Counts the polls of events in this process. A batch is a run of launches without one.
inline std::atomic<uint64_t> event_polls = 0;

// True once for each time that a test created the file.
bool Injected(const std::string& name);
// True while the file exists. It then creates NAME.reached for the test to wait for.
bool Held(const std::string& name);
// Blocks the calling thread while the file exists.
void BlockWhileHeld(const std::string& name);

bool Initialized();
// Null if the thread has none.
CUcontext CurrentContext();
// Whether a call that needs a context may go ahead.
CUresult CheckContext();
// The context of a device of this process's; null if there is none.
CUcontext ContextOf(int ordinal);

// Where the host sees memory that `context` may touch. Otherwise null, and the context has faulted.
std::byte* Reach(CUcontext context, CUdeviceptr address, uint64_t bytes);
bool IsReachable(CUcontext context, CUdeviceptr address, uint64_t bytes);
// The context of the GPU on which `address` lies, or null.
CUcontext OwnerOf(CUdeviceptr address);

// The stream calls `work` until it returns true.
CUresult Enqueue(CUstream stream, std::function<bool(CUcontext)> work);
CUstream NewStream(CUcontext context);
// Waits for all the work that is now queued in the context.
CUresult Drain(CUcontext context);

}  // namespace gradbus::sim

#define SIM_TRY(call)                                                             \
  do {                                                                            \
    if (const CUresult failure = (call); failure != CUDA_SUCCESS) return failure; \
  } while (false)
