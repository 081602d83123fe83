#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/gpu_importer.h"
#include "daemon/engine/cuda/options.h"
#include "daemon/engine/transport.h"
#include "daemon/loop/task_queue.h"

namespace gradbus::engine {

struct GpuStatus {
  int number = 0;
  GpuUuid uuid;
  std::string name;
  uint64_t mapped_buffers = 0;
  uint64_t mapped_bytes = 0;
  std::string fault;
};

struct CudaStatus {
  std::vector<GpuStatus> gpus;  // Those that are open.
  size_t communicators = 0;
  std::string stuck_call;  // Describes a call into the driver that is overdue, if any is.
};

// Sets the variables that CUDA and NCCL read, whatever the daemon has inherited. Call it while the
// process has one thread.
void PrepareForCuda();

// Runs operations on GPU memory. It loads CUDA when the first client shares some, opens each GPU on
// first use, and loads NCCL when ranks without peer access first meet.
//
// Only the event loop calls it. The loop starts the copies and kernels and polls for them; what is
// slow happens on threads of the engine's. Executors and mappings must not outlive it.
class CudaEngine : public Engine, public InterNodeEngine, public GpuImporter {
 public:
  // Borrows `loop`.
  static std::unique_ptr<CudaEngine> Create(cuda::Options options, TaskQueue& loop);

  // Polls NCCL, and returns whether anything changed.
  virtual bool Advance() = 0;
  // Whether Advance() must be polled, because no event will announce the next change.
  virtual bool busy() const = 0;
  // Set once a GPU has failed in a way that only a new process can mend.
  virtual std::optional<Error> Fault() const = 0;
  virtual CudaStatus Status() const = 0;
  // `report` hears whether the driver is responsive whenever that changes. It runs on another
  // thread, since the event loop may be the one that is stuck. Pass null before it becomes invalid.
  virtual void ReportHealthTo(std::function<void(bool)> report) = 0;
};

}  // namespace gradbus::engine
