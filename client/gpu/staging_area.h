#pragma once

#include <cstdint>
#include <memory>

#include "client/connection.h"
#include "client/gpu/device_contexts.h"
#include "gpu/virtual_range.h"

namespace gradbus::client {

// GPU memory that gradbus allocates and shares with the daemon, to stage other memory through.
class StagingArea {
 public:
  // Allocates at least `bytes`. Borrows its other arguments, and `context` must be current.
  StagingArea(Connection& connection, DeviceContexts& devices, const gpu::Context& context,
              uint64_t bytes);
  StagingArea(const StagingArea&) = delete;
  StagingArea& operator=(const StagingArea&) = delete;
  // Releases the buffer. The daemon keeps it for the operations that are published, and this
  // process for as long as anyone holds memory().
  ~StagingArea();

  uint64_t buffer() const { return buffer_; }
  const std::shared_ptr<gpu::VirtualRange>& memory() const { return memory_; }

 private:
  Connection& connection_;
  std::shared_ptr<gpu::VirtualRange> memory_;
  uint64_t buffer_ = 0;
};

}  // namespace gradbus::client
