#pragma once

#include <optional>

#include "base/gpu_importer.h"
#include "gpu/driver.h"
#include "gpu/virtual_range.h"

namespace gradbus::engine::cuda {

// A client's GPU memory, mapped. Its size is the driver's word, not the client's. Making and
// destroying one are slow.
class Import : public Mapping {
 public:
  // Borrows `context`, which must outlive it.
  Import(const gpu::Context& context, const GpuShare& share);
  Import(const Import&) = delete;
  Import& operator=(const Import&) = delete;
  ~Import();

  // Lets a GPU that has peer access to this one use the memory, and returns whether it can.
  bool OpenTo(const gpu::Context& peer) const;

 private:
  void OpenHandle(const IpcHandle& handle);
  void MapParts(const GpuShare& share);
  void CheckOpened(CUresult result) const;

  const gpu::Context& context_;
  CUdeviceptr address_ = 0;
  std::optional<gpu::VirtualRange> range_;
};

}  // namespace gradbus::engine::cuda
