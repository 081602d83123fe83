#include "client/gpu/shareable_allocations.h"

#include <algorithm>
#include <map>
#include <mutex>

namespace gradbus::client {
namespace {

struct Promises {
  std::mutex mutex;
  // Buffer ids, by the first address of their allocations. An address that comes back as other
  // memory has another id, so a promise ends with its allocation even if nobody forgets it.
  std::map<Promiser, std::map<uint64_t, uint64_t>> buffer_ids;
};

// Never destroyed, since an allocator may free memory after static destructors have run.
Promises& ThePromises() {
  static auto* const promises = new Promises;
  return *promises;
}

}  // namespace

bool AllowSharing(Promiser promiser, uintptr_t address) {
  const std::optional<GpuPointer> pointer = GpuPointer::At(address);
  if (pointer && pointer->sharing == GpuPointer::Sharing::kByHandle) {
    const std::scoped_lock lock(ThePromises().mutex);
    ThePromises().buffer_ids[promiser][pointer->start] = pointer->buffer_id;
  }
  return pointer.has_value();
}

void ForgetSharing(Promiser promiser, uintptr_t address) {
  const std::optional<GpuPointer> pointer = GpuPointer::At(address);
  const std::scoped_lock lock(ThePromises().mutex);
  if (address == 0) ThePromises().buffer_ids.erase(promiser);
  if (pointer) ThePromises().buffer_ids[promiser].erase(pointer->start);
}

bool IsSharingAllowed(const GpuPointer& allocation) {
  const std::scoped_lock lock(ThePromises().mutex);
  return std::ranges::any_of(ThePromises().buffer_ids, [&](const auto& entry) {
    const auto found = entry.second.find(allocation.start);
    return found != entry.second.end() && found->second == allocation.buffer_id;
  });
}

}  // namespace gradbus::client
