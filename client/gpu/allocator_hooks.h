// Hooks a framework's caching allocator, so that the daemon may map what it allocates, and has
// unmapped a block by the time that it is freed.
//
// PyTorch frees its cache from C++ when an allocation fails, and retries at once. Its own hook for
// that needs code compiled against each version, so gradbus redirects the allocator's calls into
// CUDA instead. The hooks take no lock that the allocator's callers may hold, and never call
// Python.
#pragma once

namespace gradbus::client {

// Redirects the library's calls of cudaMalloc and cudaFree. It starts no CUDA context. Throws if it
// cannot, and the library's memory is then staged.
void WatchAllocator(const char* library);

// Redirects the watched library's calls of cuMemUnmap, if it has looked that up by now. Call it
// before sharing virtual memory.
void WatchUnmapping();

}  // namespace gradbus::client
