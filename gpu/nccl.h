// The table of NCCL's functions. Every call that gradbus makes into NCCL goes through it.
#pragma once

#include <nccl.h>

#include <string>
#include <string_view>

#include "base/symbols.h"

#define GRADBUS_NCCL_FUNCTIONS(X) \
  X(ncclAllGather)                \
  X(ncclAllReduce)                \
  X(ncclBroadcast)                \
  X(ncclCommAbort)                \
  X(ncclCommGetAsyncError)        \
  X(ncclCommInitRankConfig)       \
  X(ncclGetErrorString)           \
  X(ncclGetLastError)             \
  X(ncclGetUniqueId)              \
  X(ncclGetVersion)               \
  X(ncclGroupEnd)                 \
  X(ncclGroupStart)               \
  X(ncclReduceScatter)

namespace gradbus::gpu {

// A loaded NCCL library, which is never unloaded.
struct Nccl : Symbols {
  // Throws if there is no NCCL at `path`, or one that is too old.
  explicit Nccl(const std::string& path);

  // Throws unless one thread may have several non-blocking groups in flight, as the daemon has for
  // communicators that span nodes. Older versions keep a group's state in the calling thread.
  void CheckFitForNodes() const;
  std::string VersionText() const;

  // Throws if a call failed while trying to do `action`. Returns false if it is still in progress.
  bool Check(ncclResult_t result, std::string_view action) const;

  int version = 0;
  GRADBUS_NCCL_FUNCTIONS(GRADBUS_DECLARE_FUNCTION)
};

}  // namespace gradbus::gpu
