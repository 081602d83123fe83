#include "kernel/kernel.h"

#include <algorithm>
#include <array>

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/kernel.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernel/fused_kernel-inl.h"
#include "kernel/general_kernel-inl.h"

#if HWY_ONCE
namespace gradbus {

namespace {

struct Target {
  const char* name;
  // It is null if the target is not compiled, or cannot run here.
  decltype(&HWY_STATIC_DISPATCH(FindFusedKernel)) find_fused;
  decltype(&HWY_STATIC_DISPATCH(GeneralTile)) general;
};

// Lists the targets, best first. Highway's own dispatch would need its shared library.
std::array<Target, 3> Targets() {
  __builtin_cpu_init();
  const auto when = [](bool supported, decltype(Target::find_fused) find_fused) {
    const bool extras = __builtin_cpu_supports("aes") && __builtin_cpu_supports("pclmul");
    return supported && extras ? find_fused : nullptr;
  };
  // The general kernel is large, and its statistics are the same on every target.
  decltype(Target::general) widest = HWY_CHOOSE_AVX2(GeneralTile);
  if constexpr (kKernelCasts) widest = HWY_CHOOSE_AVX3(GeneralTile);
  return {{{"AVX3", when(__builtin_cpu_supports("x86-64-v4"), HWY_CHOOSE_AVX3(FindFusedKernel)),
            widest},
           {"AVX2", when(__builtin_cpu_supports("x86-64-v3"), HWY_CHOOSE_AVX2(FindFusedKernel)),
            HWY_CHOOSE_AVX2(GeneralTile)},
           {hwy::TargetName(HWY_STATIC_TARGET), &HWY_STATIC_DISPATCH(FindFusedKernel),
            &HWY_STATIC_DISPATCH(GeneralTile)}}};
}

Target& ChosenTarget() {
  static Target chosen = [] {
    const auto targets = Targets();
    return *std::ranges::find_if(targets, &Target::find_fused);
  }();
  return chosen;
}

}  // namespace

void RunKernel(const KernelArgs& args, OpStats& stats) {
  const Target& target = ChosenTarget();
  const auto fused = args.portable_stats ? nullptr : target.find_fused(args.spec, args.accumulates);
  size_t done = 0;
  while (done < args.count) {
    if (fused != nullptr) done = fused(args, done, stats);
    const size_t count = std::min(HWY_STATIC_DISPATCH(kTile), args.count - done);
    if (count != 0) target.general(args, done, count, stats);
    done += count;
  }
}

const char* KernelTarget() { return ChosenTarget().name; }

std::vector<std::string> KernelTargets() {
  std::vector<std::string> names;
  for (const Target& target : Targets()) {
    if (target.find_fused != nullptr) names.emplace_back(target.name);
  }
  return names;
}

void UseKernelTarget(std::string_view name) {
  for (const Target& target : Targets()) {
    if (target.find_fused != nullptr && target.name == name) ChosenTarget() = target;
  }
}

}  // namespace gradbus
#endif
