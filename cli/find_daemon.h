// Finds the daemons that a command is about, when the user has named none.
#pragma once

#include <string>
#include <vector>

#include "cli/commands.h"

namespace gradbus::cli {

// Returns `common` once for each daemon: the one that it names, or else the system's, or else every
// private daemon of this user that is running. Throws if there is none.
std::vector<CommonOptions> FindDaemons(const CommonOptions& common);

// Returns `common` with the one daemon that has `job`, or without a job the one that has this
// process's settings. Throws a list of the daemons if that leaves no single one.
CommonOptions ChooseDaemon(const CommonOptions& common, const std::string& job = "");

}  // namespace gradbus::cli
