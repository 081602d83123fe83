#include "gpu/nccl.h"

#include "base/error.h"

namespace gradbus::gpu {

Nccl::Nccl(const std::string& path) {
  constexpr const char* kFix = "start gradbusd with --nccl and the path of NCCL 2.18 or later";
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    const std::string_view cause = dlerror();  // NOLINT(concurrency-mt-unsafe): it is per thread.
    Throw(ErrorCode::kUnsupported,
          "ranks on GPUs without peer access need NCCL, which does not load ({:?}); {}", cause,
          kFix);
  }
  GRADBUS_NCCL_FUNCTIONS(GRADBUS_FIND_FUNCTION)
  if (missing != nullptr) Throw(ErrorCode::kUnsupported, "{:?} lacks {}; {}", path, missing, kFix);
  ncclGetVersion(&version);
  if (version < NCCL_VERSION(2, 18, 0)) {
    Throw(ErrorCode::kUnsupported, "{:?} is NCCL {}; {}", path, VersionText(), kFix);
  }
}

void Nccl::CheckFitForNodes() const {
  if (version >= NCCL_VERSION(2, 27, 3)) return;
  Throw(ErrorCode::kUnsupported,
        "NCCL {} is too old for GPUs on several nodes; start gradbusd with --nccl and the path of "
        "NCCL 2.27.3 or later",
        VersionText());
}

std::string Nccl::VersionText() const {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

bool Nccl::Check(ncclResult_t result, std::string_view action) const {
  if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
  const std::string_view detail = ncclGetLastError(nullptr);
  Throw(ErrorCode::kGpuFailed, "NCCL cannot {}: {}{}", action, ncclGetErrorString(result),
        detail.empty() ? "" : fmt::format(" ({:?})", detail));
}

}  // namespace gradbus::gpu
