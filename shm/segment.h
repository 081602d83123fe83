#pragma once

#include <boost/interprocess/mapped_region.hpp>
#include <cstddef>
#include <cstdint>
#include <tuple>

#include "base/unique_fd.h"

namespace gradbus::shm {

// Returns the size of the node's memory and swap space together.
uint64_t MachineMemoryBytes();

// Returns the size of a memfd. Throws if it could change, or an access could fault.
size_t SealedSize(int file);

// One process's mapping of a memfd. The memory lives until the last process unmaps it, so neither
// side can pull it from under the other, by choice or by dying.
class Segment {
 public:
  // Makes a memfd of `bytes` (at least 1), sealed at that size. Its pages are committed here, so
  // that lack of memory is an error now and is charged to this process.
  static UniqueFd CreateFile(const char* name, size_t bytes);
  // Makes such a memfd with no pages yet. Each is charged to the process that touches it first.
  static UniqueFd CreateSparseFile(const char* name, size_t bytes);
  // Commits the first `bytes` of such a file.
  static void Commit(int file, size_t bytes);

  // Maps all of `file`, which the caller may then close. Refuses a file that could shrink or
  // otherwise make an access fault.
  explicit Segment(int file);

  std::byte* data() const { return static_cast<std::byte*>(region_.get_address()); }
  size_t size() const { return size_; }
  // Returns the length of the mapping, which exceeds size() by padding that nobody may touch.
  size_t extent() const { return region_.get_size(); }

 private:
  boost::interprocess::mapped_region region_;
  size_t size_ = 0;
};

// Touches the pages of a sparse file, so that they are charged to this process and not its peer.
inline void Prefault(const void* memory, size_t bytes) {
  constexpr size_t kMinPageBytes = 4096;
  for (size_t offset = 0; offset < bytes; offset += kMinPageBytes) {
    std::ignore = uint8_t{static_cast<const volatile uint8_t*>(memory)[offset]};
  }
}

}  // namespace gradbus::shm
