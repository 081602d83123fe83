// What the trainer has loaded. The client loads neither CUDA nor NCCL, and never initializes CUDA:
// a process without the driver has no device pointers, and one that has yet to fork must stay able
// to.
#pragma once

#include <optional>
#include <string>

#include "gpu/driver.h"

namespace gradbus::client {

// Null unless the process has loaded the driver. It costs a few nanoseconds.
const gpu::Driver* LoadedDriver();

std::optional<std::string> LoadedNcclPath();

}  // namespace gradbus::client
