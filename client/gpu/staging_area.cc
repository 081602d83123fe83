#include "client/gpu/staging_area.h"

#include <algorithm>
#include <utility>

namespace gradbus::client {
namespace {

uint64_t RoundUp(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

StagingArea::~StagingArea() {
  try {
    Release();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the daemon is lost.
  }
}

void StagingArea::Release() {
  if (!memory_) return;
  // Copies may still be queued.
  gpus_.Retire(context_, [memory = std::exchange(memory_, nullptr)] {});
  connection_.Release(buffer_);
}

void StagingArea::Clear() {
  copies_.clear();
  used_ = 0;
}

uint64_t StagingArea::Add(Range addresses, bool written) {
  if (written && !copies_.empty() && copies_.back().addresses == addresses) {
    copies_.back().written = true;
  } else {
    copies_.push_back({addresses, used_, written});
    used_ += RoundUp(addresses.size(), 256);
  }
  return copies_.back().offset;
}

uint64_t StagingArea::Reserve() {
  const uint64_t size = memory_ ? memory_->size() : 0;
  if (used_ <= size) return buffer_;
  const gpu::Driver& cu = *context_.driver;
  const CUmemAllocationProp properties = gpu::ExportableMemory(context_);
  size_t granularity = 0;
  cu.Check(
      cu.cuMemGetAllocationGranularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
      "prepare GPU memory for staging");
  const uint64_t bytes = RoundUp(std::max(used_, size + (size / 2)), granularity);
  auto larger = std::make_shared<gpu::VirtualRange>(context_, bytes);
  CUmemGenericAllocationHandle handle = 0;
  cu.Check(cu.cuMemCreate(&handle, bytes, &properties, 0),
           fmt::format("allocate {} bytes of GPU memory for staging", bytes));
  larger->Append(handle, bytes);
  Release();
  buffer_ = gpus_.exports().ShareStaging(context_, {larger->address(), larger->address() + bytes});
  memory_ = std::move(larger);
  return buffer_;
}

void StagingArea::CopyIn(CUstream stream) const {
  const gpu::Driver& cu = *context_.driver;
  for (const Copy& copy : copies_) {
    cu.Check(cu.cuMemcpyDtoDAsync(memory_->address() + copy.offset, copy.addresses.begin,
                                  copy.addresses.size(), stream),
             "stage GPU memory");
  }
}

void StagingArea::CopyOut(CUstream stream) const {
  const gpu::Driver& cu = *context_.driver;
  for (const Copy& copy : copies_) {
    if (!copy.written) continue;
    cu.Check(cu.cuMemcpyDtoDAsync(copy.addresses.begin, memory_->address() + copy.offset,
                                  copy.addresses.size(), stream),
             "copy staged GPU memory back");
  }
}

}  // namespace gradbus::client
