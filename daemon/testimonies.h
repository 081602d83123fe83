#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "daemon/control/desk.h"

namespace gradbus {

// What the nodes of one job have said of it, this one among them.
struct Testimonies {
  uint64_t job = 0;  // This daemon's number for it, or 0 if none of its groups has formed here.
  std::vector<std::string> reports;
};

// Only a rank's own node knows whether it is late and what its process does. This puts what they
// have said in place of this node's guesses, and adds the groups that have no rank here.
void MergeTestimonies(const Testimonies& testimonies, const v1::DiagnoseRequest& request,
                      v1::DiagnoseResponse& report);

}  // namespace gradbus
