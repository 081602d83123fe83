// Large copies in the host's memory.
#pragma once

#include <cstddef>
#include <span>

namespace gradbus::client {

// Advice for madvise() that older headers lack. A kernel without it leaves the pages to faults.
inline constexpr int kPopulateRead = 22;
inline constexpr int kPopulateWrite = 23;

struct HostCopy {
  std::byte* to;
  std::span<const std::byte> from;
};

// Copies without reading the target into the cache, which saves a third of the memory traffic and
// leaves the cache to the training step. memcpy() does so only for blocks of the cache's own size.
void CopyPastCache(const HostCopy& copy);

// Copies on several threads, to targets that may have no pages yet. A new process spends more time
// on getting those than on the copy, while the other ranks' cores have nothing to do.
void CopyInParallel(std::span<const HostCopy> copies);

}  // namespace gradbus::client
