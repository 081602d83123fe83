#include "client/gpu/staging_area.h"

namespace gradbus::client {

StagingArea::StagingArea(Connection& connection, DeviceContexts& devices,
                         const gpu::Context& context, uint64_t bytes)
    : connection_(connection) {
  const gpu::Driver& cu = *context.driver;
  const CUmemAllocationProp properties = gpu::ExportableMemory(context);
  size_t granularity = 0;
  cu.Check(
      cu.cuMemGetAllocationGranularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
      "prepare GPU memory for staging");
  bytes = (bytes + granularity - 1) / granularity * granularity;
  memory_ = std::make_shared<gpu::VirtualRange>(context, bytes);
  memory_->AppendNew(bytes, fmt::format("allocate {} bytes of GPU memory for staging", bytes));
  buffer_ =
      devices.exports().ShareStaging(context, {memory_->address(), memory_->address() + bytes});
}

StagingArea::~StagingArea() {
  try {
    connection_.Release(buffer_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the daemon is lost.
  }
}

}  // namespace gradbus::client
