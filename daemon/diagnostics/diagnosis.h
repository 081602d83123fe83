// Turns the queue's record into the answer to "why is this job not going on?".
#pragma once

#include <cstdint>
#include <string>

#include "base/clock.h"
#include "daemon/queue/status.h"

namespace gradbus {

namespace v1 {
class DiagnoseRequest;
class DiagnoseResponse;
}  // namespace v1

// `status` was taken at `now`, with history. It looks into /proc, so keep it off the event loop.
void FillDiagnosis(const queue::QueueStatus& status, Time now, const v1::DiagnoseRequest& request,
                   v1::DiagnoseResponse& report);

// Returns what this node tells the job's other nodes. It is a serialized DiagnoseResponse that also
// describes every rank on this node.
std::string DiagnoseForPeers(const queue::QueueStatus& status, Time now, uint64_t job);

}  // namespace gradbus
