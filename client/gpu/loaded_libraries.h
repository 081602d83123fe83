// Finds the CUDA driver and NCCL if the trainer has loaded them. The client never loads or
// initializes either: a process without the driver has no device pointers, and one that has yet to
// fork must stay able to.
#pragma once

#include <optional>
#include <string>

#include "gpu/driver.h"

namespace gradbus::client {

// Returns the driver, or null unless the process has loaded it. It costs a few nanoseconds.
const gpu::Driver* LoadedDriver();

std::optional<std::string> LoadedNcclPath();

}  // namespace gradbus::client
