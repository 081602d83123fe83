#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "gradbus.h"
#include "xla/ffi/api/ffi.h"

namespace gradbus::ffi {

// A group that Python has lent to the handlers. Any thread may call it.
//
// A compiled program may outlive its group, so it names the group by an id that is never reused.
class LentGroup {
 public:
  LentGroup(int64_t id, gradbus_group* group) : id_(id), group_(group) {}

  // Registers a group, and returns its id.
  static int64_t Add(gradbus_group* group);
  // Returns null once the group has left.
  static std::shared_ptr<LentGroup> Find(int64_t id);
  // Leaves the group and frees it, which fails the operations that handlers are waiting for.
  static void Leave(int64_t id);

  static xla::ffi::Error LeftError();

  // Runs an operation to its end, after which nothing touches its buffers. Unless `world_size` is
  // 0, the group must still have that many ranks.
  xla::ffi::Error Run(const gradbus_op& op, int world_size);

  // Returns the error that the next operation would report.
  xla::ffi::Error Check();

 private:
  // Calls `function` with the group, unless that has left. It must return soon, since Leave waits.
  template <class Function>
  std::optional<gradbus_status> Use(Function function);
  xla::ffi::Error Report(std::optional<gradbus_status> status) const;

  const int64_t id_;
  std::mutex mutex_;
  std::condition_variable changed_;
  gradbus_group* group_;  // Null once it has left.
  int users_ = 0;
  bool leaving_ = false;
};

}  // namespace gradbus::ffi
