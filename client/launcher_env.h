// Reads the rank, the job and the rendezvous address from the variables that a launcher has set.
#pragma once

#include <string>

#include "base/join_request.h"

namespace gradbus::client {

struct Launch {
  int rank = 0;
  int world_size = 1;
};

// Returns the rank and world size, or rank 0 of 1 without a launcher. Throws if they are invalid.
Launch FindLaunch();

// How ranks without a ticket find each other.
struct LaunchedJob {
  // Tells this job from the user's others, and is empty without a launcher. It is no secret, so the
  // daemon combines it with the user's identity.
  std::string name;
  RendezvousAddress rendezvous;
};

// Returns the launcher's job. Throws if it spans several nodes but has no rendezvous address.
LaunchedJob FindLaunchedJob();

RendezvousAddress::NodeSpan FindNodeSpan();
// Returns the address of the job's first node, or an empty one if the job stays on this node.
NetAddress FirstNodeAddress();

}  // namespace gradbus::client
