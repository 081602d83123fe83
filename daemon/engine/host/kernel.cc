#include "daemon/engine/host/kernel.h"

#include <algorithm>

// Highway compiles this file once for each instruction set, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "daemon/engine/host/kernel.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "daemon/engine/host/fused_kernel-inl.h"
#include "daemon/engine/host/general_kernel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gradbus::engine::HWY_NAMESPACE {
namespace {

void Run(const KernelArgs& args, OpStats& stats) {
  const FusedKernel fused = FindFusedKernel(args.spec, args.accumulates);
  size_t done = 0;
  while (done < args.count) {
    if (fused != nullptr) done = fused(args, done, stats);
    const size_t count = std::min(kTile, args.count - done);
    if (count != 0) GeneralTile(args, done, count, stats);
    done += count;
  }
}

const char* Target() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace gradbus::engine::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradbus::engine {

HWY_EXPORT(Run);
HWY_EXPORT(Target);

void RunKernel(const KernelArgs& args, OpStats& stats) { HWY_DYNAMIC_DISPATCH(Run)(args, stats); }

const char* KernelTarget() { return HWY_DYNAMIC_DISPATCH(Target)(); }

}  // namespace gradbus::engine
#endif
