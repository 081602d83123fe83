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

HWY_BEFORE_NAMESPACE();
namespace gradbus::HWY_NAMESPACE {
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

}  // namespace
}  // namespace gradbus::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradbus {

namespace {

struct Target {
  const char* name;
  void (*run)(const KernelArgs&, OpStats&);  // Null if it is not compiled, or cannot run here.
};

// Lists the targets, best first. Highway's own dispatch would need its shared library.
std::array<Target, 4> Targets() {
  __builtin_cpu_init();
  const bool sse4 = __builtin_cpu_supports("x86-64-v2") && __builtin_cpu_supports("aes") &&
                    __builtin_cpu_supports("pclmul");
  const auto when = [](bool supported, decltype(Target::run) run) {
    return supported ? run : nullptr;
  };
  return {{{"AVX3", when(sse4 && __builtin_cpu_supports("x86-64-v4"), HWY_CHOOSE_AVX3(Run))},
           {"AVX2", when(sse4 && __builtin_cpu_supports("x86-64-v3"), HWY_CHOOSE_AVX2(Run))},
           {"SSE4", when(sse4, HWY_CHOOSE_SSE4(Run))},
           {hwy::TargetName(HWY_STATIC_TARGET), &HWY_STATIC_DISPATCH(Run)}}};
}

Target& ChosenTarget() {
  static Target chosen = [] {
    const auto targets = Targets();
    return *std::ranges::find_if(targets, &Target::run);
  }();
  return chosen;
}

}  // namespace

void RunKernel(const KernelArgs& args, OpStats& stats) { ChosenTarget().run(args, stats); }

const char* KernelTarget() { return ChosenTarget().name; }

std::vector<std::string> KernelTargets() {
  std::vector<std::string> names;
  for (const Target& target : Targets()) {
    if (target.run != nullptr) names.emplace_back(target.name);
  }
  return names;
}

void UseKernelTarget(std::string_view name) {
  for (const Target& target : Targets()) {
    if (target.run != nullptr && target.name == name) ChosenTarget() = target;
  }
}

}  // namespace gradbus
#endif
