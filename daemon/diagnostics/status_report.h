// Turns the queue's status into the control service's messages. Neither side knows the other.
#pragma once

#include "daemon/diagnostics/daemon_status.h"
#include "proto/control.pb.h"

namespace gradbus {

// Leaves out the ranks' GPUs.
void FillGroupReport(const queue::GroupStatus& group, Time now, v1::Group& report);
void FillOperationReport(const queue::OpRecord& record, int world_size, Time now,
                         v1::Operation& report);
void FillStatusReport(const DaemonStatus& status, v1::GetStatusResponse& report);

}  // namespace gradbus
