// Reads the rank and the world size from the variables that a launcher has set.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "base/join_request.h"

namespace gradbus::client {

// The variables of one kind of launcher.
struct Launcher {
  const char* name;
  const char* rank;
  const char* world_size;
  const char* local_world_size;
  // Only the launcher itself sets this, whereas people also set the first two by hand.
  const char* proof;
  const char* hostname = "MASTER_ADDR";  // It names the first node.
  const char* port = "MASTER_PORT";
};

// Returns the variable's value, which is empty if it is unset.
std::string_view Variable(const char* name);
// Parses a variable as a number, or throws. With `leading`, other text may follow, as in "4(x2)".
int Number(const Launcher& launcher, const char* name, bool leading = false);

// Returns the launcher that has started this process, followed by any others whose variables give
// the same rank and world size. It is empty without a launcher.
std::vector<const Launcher*> FindLaunchers();

struct Launch {
  int rank = 0;
  int world_size = 1;
};

// Returns the rank and world size, or rank 0 of 1 without a launcher. Throws if the variables are
// invalid, incomplete or contradictory.
Launch FindLaunch();

// Returns what the launcher says of the nodes of a group that has `world_size` ranks.
RendezvousAddress::NodeSpan FindNodeSpan(int world_size);
// Returns the address of the job's first node. It is loopback if the variables say so, and empty if
// they name none or the job stays on this node.
NetAddress FirstNodeAddress();

}  // namespace gradbus::client
