// Reads from /proc what this process and its ancestors were started with.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gradbus::client {

// These return nothing for a process that cannot be seen.
std::vector<std::string> CommandLineOf(int pid);
bool HasMapped(int pid, std::string_view library);

// The process that gave this one some variables.
struct VariableSource {
  // The nearest ancestor that was started without them. It is the parent if this process has set
  // them itself, and 0 if it is outside this PID namespace.
  int pid = 0;
  int distance = 0;  // 0 if this process has set them, 1 for its parent, and so on.
  bool readable = true;
  int child = 0;  // The child of that ancestor that leads to this process.
};

// Returns where the current values of the variables come from.
VariableSource FindSourceOf(const std::vector<const char*>& names);

// Returns 0 if the parent is outside this PID namespace.
int ParentOf(int pid);
// Whether a signal has stopped the process. A debugger does not count.
bool IsStopped(int pid);
// Whether another child of `parent` has the command line of `child`, apart from numbers.
bool HasSimilarChild(int parent, int child);
// Whether the process leads a terminal's session, as the shell in which a user types does.
bool IsLoginShell(int pid);

}  // namespace gradbus::client
