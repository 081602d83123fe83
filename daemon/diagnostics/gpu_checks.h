#pragma once

#include <vector>

#include "daemon/diagnostics/doctor_checks.h"

namespace gradbus {

// Checks the driver, and what NCCL needs: its library, NVML, /dev/shm and peer access. Also says
// whether MPS is in use. It loads libraries, so keep it off the event loop.
std::vector<Finding> CheckGpus(const DaemonOptions& options, const DaemonStatus& status);

}  // namespace gradbus
