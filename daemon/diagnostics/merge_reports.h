#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "proto/control.pb.h"

namespace gradbus {

// What the nodes of one job have said of it, this one among them.
struct JobReports {
  uint64_t job = 0;  // This daemon's number for it, or 0 if none of its groups has formed here.
  std::vector<std::string> reports;
};

// Replaces this node's guesses in `report` with what each rank's own node says of it, and adds the
// groups that have no rank here. Only its own node knows whether a rank is late, and why.
void MergeReports(const JobReports& job_reports, const v1::DiagnoseRequest& request,
                  v1::DiagnoseResponse& report);

}  // namespace gradbus
