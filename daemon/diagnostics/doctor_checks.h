// What `gradbus doctor` can learn only inside the daemon, whose limits and devices are its own.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "daemon/diagnostics/daemon_status.h"
#include "daemon/options.h"

namespace gradbus {

struct Finding {
  // These equal the values of v1::Check::Verdict.
  enum class Verdict : uint8_t { kOk = 1, kSkipped, kWarning, kFailed };

  const char* name = "";
  Verdict verdict = Verdict::kOk;
  std::string text;
  const char* fix = "";
};

// It loads libraries, so keep it off the event loop.
std::vector<Finding> RunDoctorChecks(const DaemonOptions& options, const DaemonStatus& status);

}  // namespace gradbus
