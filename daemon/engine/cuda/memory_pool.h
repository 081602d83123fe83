#pragma once

#include <boost/icl/interval_set.hpp>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/clock.h"
#include "daemon/engine/cuda/driver_tasks.h"
#include "gpu/driver.h"

namespace gradbus::engine::cuda {

// A fixed amount of the daemon's own memory on one GPU, which it lends in blocks. A worker thread
// allocates it when it is first needed, and it then lasts as long as the process. Only the event
// loop calls it.
class MemoryPool {
 public:
  // The address of a block, which returns to the pool with its last owner.
  using Block = std::shared_ptr<const CUdeviceptr>;

  // Borrows `context` and `tasks`. `purpose` continues "allocate 100 bytes on GPU-1 ...".
  MemoryPool(const gpu::Context& context, DriverTasks& tasks, uint64_t bytes, std::string purpose)
      : context_(context), tasks_(tasks), bytes_(bytes), purpose_(std::move(purpose)) {}

  // Returns null while there is no room. Throws if allocating the pool has failed after the caller
  // began, at `since`. A later caller makes it try again.
  Block TryAllocate(uint64_t bytes, Time since);

 private:
  void AllocatePool();

  const gpu::Context& context_;
  DriverTasks& tasks_;
  const uint64_t bytes_;
  const std::string purpose_;
  bool requested_ = false;
  std::optional<Error> failure_;
  Time failed_at_;
  boost::icl::interval_set<CUdeviceptr> free_;
};

}  // namespace gradbus::engine::cuda
