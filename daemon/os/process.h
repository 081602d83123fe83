// What the daemon does to its own process before it starts any thread.
#pragma once

#include <string>

#include "base/unique_fd.h"

namespace gradbus {

// A private daemon is the child of some trainer, but serves them all. This drops what it inherited
// from that one: open files, soft resource limits, and a pinning to certain CPUs or GPUs.
void ForgetParent();

// Opens the file at `log` for appending.
UniqueFd OpenLogFile(const std::string& log);

// Goes on in a new session in the background, writing to `log`, while the caller's process exits.
// Returns the old standard error: whoever reads that to its end knows when the daemon is up.
UniqueFd Detach(const std::string& log);

void RaiseFileLimit();

// Makes all threads share one heap. Otherwise each would map its own and never give it back.
void UseOneHeap();

// Turns SIGHUP, SIGINT and SIGTERM into readable events on the returned descriptor.
UniqueFd CatchSignals();

}  // namespace gradbus
