#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>

#include "base/gpu_importer.h"
#include "daemon/session/quotas.h"
#include "daemon/session/unmapper.h"

namespace gradbus::session {

// A session's buffers, by the client's numbers for them.
using Buffers = std::unordered_map<uint64_t, std::shared_ptr<const Mapping>>;

// These count a buffer against `user` for as long as it is mapped, or throw. They borrow `tracker`
// and `unmapper`.
std::shared_ptr<const Mapping> MapSharedMemory(int file, int cpu, QuotaTracker& tracker,
                                               uint32_t user, Unmapper& unmapper);
std::shared_ptr<const Mapping> CountGpuMemory(std::shared_ptr<const Mapping> memory,
                                              QuotaTracker& tracker, uint32_t user);

}  // namespace gradbus::session
