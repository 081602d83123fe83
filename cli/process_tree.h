#pragma once

#include <sys/types.h>

namespace gradbus::cli {

// Sends SIGKILL to the processes of `leader`'s session, and to their descendants in other sessions.
// The leader itself may have gone already.
void KillProcessTree(pid_t leader);

}  // namespace gradbus::cli
