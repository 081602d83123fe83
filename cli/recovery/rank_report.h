#pragma once

#include <cstdint>

#include "shm/process_report.h"

namespace gradbus::cli {

// What a node's launcher knows of one of its ranks. The launchers exchange these as plain bytes,
// and all zeroes stand for a rank whose launcher is gone.
struct RankReport {
  enum class Phase : uint8_t {
    kAbsent,
    kRunning,
    kExited,
    kInterrupted,  // A signal has told its launcher to end.
  };

  Phase phase = Phase::kAbsent;
  bool stopped = false;  // By a signal.
  bool hung = false;     // Its launcher has killed it for that.
  bool short_lived = false;
  bool join_timed_out = false;  // Since the last report.
  uint32_t restarts = 0;        // How many processes have had this rank before.
  int32_t pid = 0;
  int32_t status = 0;          // As waitpid() gives it, or the interrupted launcher's exit code.
  int64_t exit_time = 0;       // By the system's clock, only to tell which rank failed first.
  uint32_t daemon_losses = 0;  // Of its node.
  shm::ProcessReport groups{};
};

}  // namespace gradbus::cli
