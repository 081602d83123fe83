#pragma once

#include <string>
#include <vector>

namespace gradbus::cli {

// Returns a command that runs the same Python program through the module `gradbus._spares`, which
// lets spares learn what the ranks import. Throws a Failure if the command is no Python program.
std::vector<std::string> WithSpareSupport(std::vector<std::string> command);

}  // namespace gradbus::cli
