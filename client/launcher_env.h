// What the program that started this process says of it.
#pragma once

#include <string>

#include "base/join_request.h"

namespace gradbus::client {

struct Launch {
  int rank = 0;
  int world_size = 1;
};

// Nothing if no launcher that gradbus knows did. Throws if its settings are invalid.
Launch FindLaunch();

// How ranks without a ticket find each other.
struct LaunchedJob {
  // Tells this job from the user's others. It is no secret, so the daemon adds the user. Empty if
  // no launcher says.
  std::string name;
  RendezvousAddress rendezvous;
};

// Throws if the ranks are on several nodes, and nothing says where they can meet.
LaunchedJob FindLaunchedJob();

RendezvousAddress::NodeSpan FindNodeSpan();
// Where the first node of a job that may span several is, or empty.
NetAddress FirstNodeAddress();

}  // namespace gradbus::client
