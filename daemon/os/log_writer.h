#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include "base/clock.h"

namespace gradbus {

// Writes the log to standard error on a thread of its own, so that a reader that stalls holds up
// nobody else. When too much is waiting, further lines are dropped. Any thread may call it. It is
// never destroyed, because its thread may be stuck in a write.
class LogWriter {
 public:
  // Also makes standard error non-blocking where it can, since UCX and NCCL write to it directly.
  static LogWriter& Start();

  // Takes one line with its line end. Returns false if it was dropped.
  bool Write(std::string_view line);
  // Waits until everything is written, but no longer than `timeout`.
  void Flush(Milliseconds timeout);

 private:
  LogWriter() = default;
  [[noreturn]] void RunThread();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::string waiting_;
  bool writing_ = false;
};

}  // namespace gradbus
