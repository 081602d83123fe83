#pragma once

#include <cstddef>

#include "base/unique_fd.h"
#include "shm/segment.h"

namespace gradbus::client {

// The client's mapping of one allocation of gradbus memory.
//
// A forked child never shares it. Shared memory has no copy-on-write, so fork() copies the
// process's smallest buffers, up to a fixed total, and makes the others inaccessible in the child.
class HostBuffer {
 public:
  // Maps `file`, which the caller may then close.
  explicit HostBuffer(int file);
  HostBuffer(const HostBuffer&) = delete;
  HostBuffer& operator=(const HostBuffer&) = delete;
  ~HostBuffer();

  const shm::Segment& segment() const { return segment_; }

  // Returns the memfd, if this keeps it open.
  const UniqueFd& file() const { return file_; }
  // Keeps the memfd open. A forked child closes it, so that it holds none of its parent's memory.
  void KeepFile(UniqueFd file);

  // Moves the contents to a new memfd at the same address, out of reach of any other process. What
  // another thread writes meanwhile may be lost.
  void MoveToNewFile();

 private:
  static void BeforeFork();
  static void AfterForkInParent();
  static void AfterForkInChild();

  const shm::Segment segment_;
  UniqueFd file_;
  void* fork_copy_ = nullptr;  // The child's copy, for the duration of a fork.
};

}  // namespace gradbus::client
