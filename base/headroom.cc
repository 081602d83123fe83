#include "base/headroom.h"

#include <sys/eventfd.h>
#include <sys/mman.h>

#include <vector>

#include "base/error.h"
#include "base/unique_fd.h"

namespace gradbus {

// The kernel is asked, since it alone knows all the limits. No page is touched.
void RequireMemory(uint64_t mapped_bytes, uint64_t heap_bytes, const char* action) {
  const uint64_t bytes = mapped_bytes + heap_bytes;
  void* probe = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  const bool enough =
      probe != MAP_FAILED && mprotect(probe, heap_bytes, PROT_READ | PROT_WRITE) == 0;
  if (probe != MAP_FAILED) munmap(probe, bytes);
  if (enough) return;
  Throw(ErrorCode::kResourceExhausted,
        "gradbusd cannot {}, since it is close to its limit on memory; free some, or raise its "
        "limit (ulimit -v and -d)",
        action);
}

void RequireDescriptors(uint64_t count) {
  std::vector<UniqueFd> probes;
  while (probes.size() < count) {
    if (probes.emplace_back(eventfd(0, EFD_CLOEXEC))) continue;
    Throw(ErrorCode::kResourceExhausted,
          "gradbusd is close to its limit on file descriptors; leave some groups, or raise its "
          "limit (ulimit -n)");
  }
}

}  // namespace gradbus
