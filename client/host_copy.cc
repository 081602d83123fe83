#include "client/host_copy.h"

#include <emmintrin.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <system_error>
#include <vector>

#include "client/background_thread.h"

namespace gradbus::client {
namespace {

// Below this, a copy is too short to gain from a system call or from bypassing the cache.
constexpr size_t kMinLargeBytes = size_t{64} << 10;
constexpr size_t kBlockBytes = size_t{4} << 20;
constexpr size_t kMaxThreads = 8;

void PopulateAndCopy(const HostCopy& copy) {
  if (copy.from.size() >= kMinLargeBytes) {
    const size_t into_page = reinterpret_cast<uintptr_t>(copy.to) % getpagesize();
    madvise(copy.to - into_page, into_page + copy.from.size(), kPopulateWrite);
  }
  CopyPastCache(copy);
}

}  // namespace

void CopyPastCache(const HostCopy& copy) {
  constexpr size_t kLine = 64;
  const auto [to, from] = copy;
  size_t at = 0;
  if (from.size() >= kMinLargeBytes) {
    at = -reinterpret_cast<uintptr_t>(to) % kLine;
    std::memcpy(to, from.data(), at);
    for (; at + kLine <= from.size(); at += kLine) {
      const auto* source = reinterpret_cast<const __m128i*>(from.data() + at);
      auto* target = reinterpret_cast<__m128i*>(to + at);
#pragma GCC unroll 4
      for (size_t i = 0; i < kLine / sizeof(__m128i); ++i)
        _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
    _mm_sfence();
  }
  if (at != from.size()) std::memcpy(to + at, from.data() + at, from.size() - at);
}

void CopyInParallel(std::span<const HostCopy> copies) {
  std::vector<HostCopy> blocks;
  size_t bytes = 0;
  for (const auto& [to, from] : copies) {
    bytes += from.size();
    for (size_t at = 0; at < from.size(); at += kBlockBytes)
      blocks.push_back({to + at, from.subspan(at, std::min(kBlockBytes, from.size() - at))});
  }
  std::atomic<size_t> next = 0;
  const auto work = [&](const std::stop_token& /*stop*/) {
    for (size_t i = next++; i < blocks.size(); i = next++) PopulateAndCopy(blocks[i]);
  };
  const auto threads =
      std::min<size_t>({bytes / kBlockBytes, std::thread::hardware_concurrency(), kMaxThreads});
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < threads)
      helpers.push_back(StartBackgroundThread("gradbus-restore", work));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
  }
  work({});
}

}  // namespace gradbus::client
