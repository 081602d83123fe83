#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/operation.h"
#include "client/connection.h"
#include "client/gpu/gpus.h"
#include "gpu/virtual_range.h"

namespace gradbus::client {

// GPU memory of gradbus's own, which stands in for memory that cannot be exported. It serves one
// operation at a time, and grows to the largest. Calls need its context to be current.
class StagingArea {
 public:
  // Borrows all three.
  StagingArea(Connection& connection, Gpus& gpus, const gpu::Context& context)
      : connection_(connection), gpus_(gpus), context_(context) {}
  StagingArea(const StagingArea&) = delete;
  StagingArea& operator=(const StagingArea&) = delete;
  ~StagingArea();

  // An operation is Clear(), any number of Add(), Reserve(), and the two copies.
  void Clear();
  // Returns the offset of the stand-in.
  uint64_t Add(Range addresses, bool written);
  bool empty() const { return copies_.empty(); }
  // Returns the number of the buffer.
  uint64_t Reserve();
  // Outputs are copied in too, so that an operation that is refused leaves them as they were.
  void CopyIn(CUstream stream) const;
  void CopyOut(CUstream stream) const;

 private:
  struct Copy {
    Range addresses;
    uint64_t offset = 0;
    bool written = false;
  };

  void Release();

  Connection& connection_;
  Gpus& gpus_;
  const gpu::Context& context_;
  std::shared_ptr<gpu::VirtualRange> memory_;
  uint64_t buffer_ = 0;
  std::vector<Copy> copies_;
  uint64_t used_ = 0;
};

}  // namespace gradbus::client
