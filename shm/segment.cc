#include "shm/segment.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"

namespace gradbus::shm {
namespace {

namespace ipc = boost::interprocess;

// Presents a borrowed descriptor as something that Boost can map.
class MappableFile {
 public:
  explicit MappableFile(int fd) : fd_(fd) {}
  // NOLINTNEXTLINE(readability-identifier-naming): Boost's MemoryMappable concept.
  ipc::mapping_handle_t get_mapping_handle() const {
    return ipc::ipcdetail::mapping_handle_from_file_handle(fd_);
  }

 private:
  int fd_;
};

// Refuses a size beyond the node's memory, which the kernel would fill until the OOM killer runs.
void CheckFitsInMemory(size_t bytes) {
  const uint64_t total = MachineMemoryBytes();
  if (bytes > total) {
    Throw(ErrorCode::kResourceExhausted,
          "cannot allocate {} bytes: the machine has {} bytes of memory; ask for less", bytes,
          total);
  }
}

}  // namespace

uint64_t MachineMemoryBytes() {
  struct sysinfo machine{};
  if (sysinfo(&machine) != 0) return UINT64_MAX;
  return (uint64_t{machine.totalram} + machine.totalswap) * machine.mem_unit;
}

size_t SealedSize(int file) {
  constexpr int kFixedSize = F_SEAL_SHRINK | F_SEAL_GROW;
  // A hugetlbfs memfd takes seals too, but faults with SIGBUS when its pool runs dry.
  struct statfs filesystem{};
  struct stat status{};
  const int seals = fcntl(file, F_GET_SEALS);
  if (seals < 0 || (seals & kFixedSize) != kFixedSize || fstatfs(file, &filesystem) != 0 ||
      filesystem.f_type != TMPFS_MAGIC || fstat(file, &status) != 0) {
    Throw(ErrorCode::kInvalidArgument,
          "shared memory must be a memfd that is sealed against shrinking and growing; use "
          "gradbus_alloc");
  }
  return status.st_size;
}

UniqueFd Segment::CreateSparseFile(const char* name, size_t bytes) {
  CheckFitsInMemory(bytes);
  UniqueFd file = UniqueFd::Checked(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING),
                                    "create shared memory");
  if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    const int error = errno;
    ThrowSystemError(error, fmt::format("allocate {} bytes of shared memory", bytes));
  }
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    ThrowSystemError(errno, "seal shared memory");
  }
  return file;
}

UniqueFd Segment::CreateFile(const char* name, size_t bytes) {
  UniqueFd file = CreateSparseFile(name, bytes);
  Commit(file.get(), bytes);
  return file;
}

void Segment::Commit(int file, size_t bytes) {
  // A signal undoes the call that it interrupts, so one large call might never finish.
  constexpr size_t kBytesPerCall = size_t{4} << 20;
  for (size_t offset = 0; offset < bytes; offset += kBytesPerCall) {
    const auto length = static_cast<off_t>(std::min(kBytesPerCall, bytes - offset));
    if (TEMP_FAILURE_RETRY(fallocate(file, 0, static_cast<off_t>(offset), length)) != 0) {
      const int error = errno;
      ThrowSystemError(error, fmt::format("allocate {} bytes of shared memory", bytes));
    }
  }
}

Segment::Segment(int file) : size_(SealedSize(file)) {
  try {
    // The extra page is never touched. Without it, the ranks' buffers of 256 MiB would lie exactly
    // 2^28 bytes apart, and lines that do so evict each other from the L1 cache of AMD's Zen.
    region_ = ipc::mapped_region(MappableFile(file), ipc::read_write, 0,
                                 size_ + ipc::mapped_region::get_page_size());
  } catch (const ipc::interprocess_exception& error) {
    ThrowSystemError(error.get_native_error(), "map shared memory");
  }
}

}  // namespace gradbus::shm
