// Checks that keep the daemon from running out of memory or descriptors. A request that would leave
// too little is refused before it takes anything, since running out later, inside some library or
// on another thread, would end every job.
#pragma once

#include <cstdint>

namespace gradbus {

// Throws kResourceExhausted unless the process could map `mapped_bytes` of a file, and then still
// allocate `heap_bytes`. `action` continues "gradbusd cannot ...".
void RequireMemory(uint64_t mapped_bytes, uint64_t heap_bytes, const char* action);

// Throws kResourceExhausted unless the process could open that many descriptors.
void RequireDescriptors(uint64_t count);

}  // namespace gradbus
