// What the program that started this process says of it.
#pragma once

#include <optional>
#include <string>

namespace gradbus::client {

struct Launch {
  int rank = 0;
  int world_size = 1;
  // Tells this job from the user's others on the node. It is no secret, so the daemon adds the
  // user.
  std::string job;
};

// Nothing if no launcher that gradbus knows did. Throws if its settings are invalid.
std::optional<Launch> FindLaunch();

}  // namespace gradbus::client
