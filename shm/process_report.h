// What the daemon tells `gradbus run` about each process that it has started.
#pragma once

#include <cstdint>

namespace gradbus::shm {

// Names one such process. A pid would not do, since the daemon may be in another PID namespace.
struct ProcessId {
  uint64_t launcher = 0;  // A random number, or 0 if no launcher watches the process.
  uint32_t local_rank = 0;
  uint32_t restarts = 0;  // How many processes have had this rank before.
};

// The state of one process in all its groups.
struct ProcessReport {
  uint32_t restarts = 0;
  uint32_t generation = 0;    // The latest among its groups, or 0 if none has formed.
  uint8_t join_timeouts = 0;  // How many of its joins have missed their deadline. It wraps around.
  bool waiting : 1 = false;   // For a join, a collective or a message.
  bool joining : 1 = false;
  bool rejoining : 1 = false;
  bool in_live_group : 1 = false;  // In one that has formed and takes operations.
  bool late : 1 = false;           // It is still in a group whose deadline it has missed.
};

}  // namespace gradbus::shm
