#include "client/gpu/loaded_libraries.h"

#include <link.h>

#include <atomic>
#include <cstdint>

namespace gradbus::client {
namespace {

uint64_t LibrariesEverLoaded() {
  uint64_t count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* first, size_t /*size*/, void* result) {
        *static_cast<uint64_t*>(result) = first->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

}  // namespace

const gpu::Driver* LoadedDriver() {
  static std::atomic<const gpu::Driver*> found = nullptr;
  static std::atomic<uint64_t> absent_at = 0;
  if (const gpu::Driver* driver = found.load(std::memory_order_acquire)) return driver;
  // Asking for a library that is not loaded searches the file system, so ask only after a change.
  const uint64_t loads = LibrariesEverLoaded();
  if (loads == absent_at.load(std::memory_order_relaxed)) return nullptr;
  void* library = dlopen(gpu::kDriverLibrary, RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) {
    absent_at.store(loads, std::memory_order_relaxed);
    return nullptr;
  }
  static const gpu::Driver driver(library);
  found.store(&driver, std::memory_order_release);
  return &driver;
}

std::optional<std::string> LoadedNcclPath() {
  void* library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return std::nullopt;
  std::optional<std::string> path;
  link_map* entry = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&entry)) == 0) path = entry->l_name;
  dlclose(library);
  return path;
}

}  // namespace gradbus::client
