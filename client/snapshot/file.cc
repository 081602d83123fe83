#include "client/snapshot/file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "base/error.h"
#include "client/host_copy.h"
#include "shm/segment.h"

// The fences order accesses of different processes, which TSan does not see anyway.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wtsan"
#endif

namespace gradbus::client::snapshot {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kPieceAlignment = 64;

constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack.

uint64_t RoundUpTo(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

// Maps the file at a multiple of the size of a huge page, without which it could have none.
std::byte* MapAligned(int file, size_t bytes, bool writable) {
  if (bytes < sizeof(FileHeader)) Throw(ErrorCode::kInternal, "a snapshot file has no header");
  const size_t length = RoundUpTo(bytes, getpagesize());
  void* const room = mmap(nullptr, length + kHugePageBytes, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) ThrowSystemError(errno, "map a snapshot");
  const size_t skipped = -reinterpret_cast<uintptr_t>(room) % kHugePageBytes;
  std::byte* const data = static_cast<std::byte*>(room) + skipped;
  if (mmap(data, length, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED | MAP_FIXED, file,
           0) == MAP_FAILED) {
    const int error = errno;
    munmap(room, length + kHugePageBytes);
    ThrowSystemError(error, "map a snapshot");
  }
  munmap(room, skipped);
  munmap(data + length, kHugePageBytes - skipped);
  for (const int advice : {MADV_DONTFORK, MADV_DONTDUMP, MADV_HUGEPAGE})
    madvise(data, length, advice);
  return data;
}

}  // namespace

uint64_t LayOut(std::span<Entry> entries) {
  uint64_t end = sizeof(FileHeader) + entries.size_bytes();
  for (Entry& entry : entries) {
    entry.offset = RoundUpTo(end, kPieceAlignment);
    end = entry.offset + entry.length;
  }
  return end;
}

uint64_t File::CapacityFor(uint64_t bytes) {
  constexpr uint64_t kMinSpare = 64 << 10;
  return RoundUpTo(bytes + (bytes / 64) + kMinSpare,
                   bytes < 4 * kHugePageBytes ? kMinSpare : kHugePageBytes);
}

File::File(const shm::SnapshotFileId& id, int file, bool writable)
    : id_(id),
      writable_(writable),
      size_(shm::SealedSize(file)),
      data_(MapAligned(file, size_, writable)),
      populated_((size_ / kHugePageBytes) + 1) {}

File::~File() { munmap(data_, size_); }

FileHeader File::ReadHeader() const {
  const std::atomic_ref id(header().commit.id);
  // Orders the caller's reads of the pieces before this check that they were not being rewritten.
  std::atomic_thread_fence(std::memory_order_acquire);
  const uint64_t before = id.load(std::memory_order_acquire);
  FileHeader copy = header();
  std::atomic_thread_fence(std::memory_order_acquire);
  copy.commit.id = id.load(std::memory_order_relaxed) == before ? before : 0;
  return copy;
}

std::optional<std::vector<Entry>> File::ReadEntries(uint64_t commit) const {
  const FileHeader found = ReadHeader();
  if (found.commit.id != commit || found.entries > (size_ - sizeof(FileHeader)) / sizeof(Entry))
    return std::nullopt;
  const auto* first = reinterpret_cast<const Entry*>(data_ + sizeof(FileHeader));
  std::vector entries(first, first + found.entries);
  if (ReadHeader().commit.id != commit) return std::nullopt;
  return entries;
}

std::span<std::byte> File::Bytes(uint64_t offset, uint64_t length) {
  if (offset > size_ || length > size_ - offset)
    Throw(ErrorCode::kInternal, "a piece of a snapshot lies outside its file");
  for (size_t block = offset / kHugePageBytes; block * kHugePageBytes < offset + length; ++block) {
    if (!populated_[block]) Populate(block);
  }
  return {data_ + offset, length};
}

// One call for each block is several times quicker than a fault for each page.
void File::Populate(size_t block) {
  std::byte* const begin = data_ + (block * kHugePageBytes);
  const size_t length = std::min(kHugePageBytes, size_ - (block * kHugePageBytes));
  populated_[block] = true;
  if (writable_ && length == kHugePageBytes) {
    // Most systems give shared memory no huge pages unless they are asked for in this way, which
    // takes a block that has a page already.
    shm::Prefault(begin, 1);
    madvise(begin, length, kCollapse);
  }
  if (madvise(begin, length, writable_ ? kPopulateWrite : kPopulateRead) != 0 &&
      (errno == ENOMEM || errno == EFAULT)) {
    populated_[block] = false;
    ThrowSystemError(ENOMEM, fmt::format("allocate a snapshot of {} bytes", size_));
  }
}

void File::Invalidate(uint64_t confirmed) {
  std::atomic_ref(header().commit.id).store(0, std::memory_order_relaxed);
  header().confirmed = confirmed;
  // Orders this before the stores that rewrite the file, even those that bypass the cache.
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void File::Finish(const FileHeader& header) {
  FileHeader unfinished = header;
  unfinished.commit.id = 0;
  this->header() = unfinished;
  // Publishes the rest of the file to whoever reads this id.
  std::atomic_ref(this->header().commit.id).store(header.commit.id, std::memory_order_release);
}

std::span<Entry> File::Entries(size_t count) {
  return {reinterpret_cast<Entry*>(Bytes(sizeof(FileHeader), count * sizeof(Entry)).data()), count};
}

}  // namespace gradbus::client::snapshot
