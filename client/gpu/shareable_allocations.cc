#include "client/gpu/shareable_allocations.h"

#include <map>
#include <mutex>

namespace gradbus::client {
namespace {

struct Promises {
  std::mutex mutex;
  // Buffer ids, by the first address of their allocations. An address that comes back as other
  // memory has another id, so a promise ends with its allocation even if nobody forgets it.
  std::map<uint64_t, uint64_t> buffer_ids;
};

// Never destroyed, since an allocator may free memory after static destructors have run.
Promises& ThePromises() {
  static auto* const promises = new Promises;
  return *promises;
}

}  // namespace

bool AllowSharing(uintptr_t address) {
  const std::optional<GpuPointer> pointer = GpuPointer::At(address);
  if (pointer && pointer->sharing == GpuPointer::Sharing::kByHandle) {
    const std::scoped_lock lock(ThePromises().mutex);
    ThePromises().buffer_ids[pointer->start] = pointer->buffer_id;
  }
  return pointer.has_value();
}

void ForgetSharing(const GpuPointer& allocation) {
  const std::scoped_lock lock(ThePromises().mutex);
  ThePromises().buffer_ids.erase(allocation.start);
}

bool IsSharingAllowed(const GpuPointer& allocation) {
  const std::scoped_lock lock(ThePromises().mutex);
  const auto found = ThePromises().buffer_ids.find(allocation.start);
  return found != ThePromises().buffer_ids.end() && found->second == allocation.buffer_id;
}

}  // namespace gradbus::client
