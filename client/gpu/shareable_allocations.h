// Records which allocations from cudaMalloc the daemon may map.
//
// CUDA leaves it undefined to free memory that another process has open by IPC handle, and nothing
// tells a library of a free. So such memory is shared only if its owner has promised to unshare it
// first. The promises are the process's, since an allocator knows of no client. Any thread may call
// these.
#pragma once

#include <cstdint>

#include "client/gpu/pointer.h"

namespace gradbus::client {

// Who has promised to unshare: the program, by gradbus_share, or the hooks in its allocator.
enum class SharedBy : uint8_t { kProgram, kAllocatorHooks };

// Records a promise for the allocation that holds `address`. Returns false if that is not GPU
// memory.
bool AllowSharing(SharedBy shared_by, uintptr_t address);
// Ends the promise for the allocation that holds `address`, or all of them if that is 0.
void ForgetSharing(SharedBy shared_by, uintptr_t address);
bool IsSharingAllowed(const GpuPointer& allocation);

}  // namespace gradbus::client
