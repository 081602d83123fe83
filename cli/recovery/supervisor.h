#pragma once

#include "cli/job_setup.h"

namespace gradbus::cli {

// Runs this node's ranks, and replaces or drops those that fail. Returns the job's exit code.
int SuperviseWithRecovery(JobSetup& job, const RunOptions& options);

}  // namespace gradbus::cli
