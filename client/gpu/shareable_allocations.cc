#include "client/gpu/shareable_allocations.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "client/per_process.h"

namespace gradbus::client {
namespace {

struct ShareRegistry {
  std::mutex mutex;
  // Buffer ids, by the first address of their allocations. An address that comes back as other
  // memory has another id, so a promise ends with its allocation even if nobody forgets it.
  std::map<SharedBy, std::map<uint64_t, uint64_t>> buffer_ids;
};

ShareRegistry& TheShareRegistry() { return PerProcess<ShareRegistry>(); }

}  // namespace

bool AllowSharing(SharedBy shared_by, uintptr_t address) {
  const std::optional<GpuPointer> pointer = GpuPointer::At(address);
  if (pointer && pointer->sharing == GpuPointer::Sharing::kByHandle) {
    const std::scoped_lock lock(TheShareRegistry().mutex);
    TheShareRegistry().buffer_ids[shared_by][pointer->start] = pointer->buffer_id;
  }
  return pointer.has_value();
}

void ForgetSharing(SharedBy shared_by, uintptr_t address) {
  const std::optional<GpuPointer> pointer = GpuPointer::At(address);
  const std::scoped_lock lock(TheShareRegistry().mutex);
  if (address == 0) TheShareRegistry().buffer_ids.erase(shared_by);
  if (pointer) TheShareRegistry().buffer_ids[shared_by].erase(pointer->start);
}

bool IsSharingAllowed(const GpuPointer& allocation) {
  const std::scoped_lock lock(TheShareRegistry().mutex);
  return std::ranges::any_of(TheShareRegistry().buffer_ids, [&](const auto& entry) {
    const auto found = entry.second.find(allocation.start);
    return found != entry.second.end() && found->second == allocation.buffer_id;
  });
}

}  // namespace gradbus::client
