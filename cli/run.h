#pragma once

#include <optional>
#include <string>
#include <vector>

namespace gradbus::cli {

// Runs `command` once for each rank, and stops the rest when one fails. Returns the exit code of
// the first that did, as a shell would give it, or 0.
int RunRanks(int ranks, std::vector<std::string> command, const std::optional<std::string>& socket);

}  // namespace gradbus::cli
