// The allocations from cudaMalloc that the daemon may open.
//
// CUDA leaves it undefined to free memory that another process has open by IPC handle, and nothing
// tells a library of a free. So such memory is shared only if its owner has promised to unshare it
// first. The promises are the process's, since an allocator knows of no client. Any thread may call
// these.
#pragma once

#include <cstdint>

#include "client/gpu/pointer.h"

namespace gradbus::client {

// Records the promise for the allocation that holds `address`. Returns false if that is not GPU
// memory.
bool AllowSharing(uintptr_t address);
// For an allocation that is about to be freed.
void ForgetSharing(const GpuPointer& allocation);
bool IsSharingAllowed(const GpuPointer& allocation);

}  // namespace gradbus::client
