#pragma once

#include "config/store.h"

namespace gradbus {

// Starts a daemon with these settings and stops it again, to throw whatever a real start would. It
// creates no file and takes no port, so it may run beside the daemon that the settings are for.
void DryRun(config::Store& store);

}  // namespace gradbus
