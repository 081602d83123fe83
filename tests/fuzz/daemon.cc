#include "tests/fuzz/daemon.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "kernel/kernel.h"

namespace gradbus::fuzz {
namespace {

std::vector<std::span<const std::byte>> allowed;

void RequireAllowed(const std::byte* memory, size_t bytes) {
  const auto holds = [&](std::span<const std::byte> region) {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(memory) - reinterpret_cast<uintptr_t>(region.data());
    return offset <= region.size() && bytes <= region.size() - offset;
  };
  Require(std::ranges::any_of(allowed, holds), "a kernel strays from the ranks' memory");
}

// Small enough to be reached.
session::Quotas SmallQuotas() {
  session::Quotas quotas;
  for (const session::ResourceName& name : session::kResources) {
    quotas.per_user[name.resource] = std::string_view(name.flag).ends_with("bytes") ? 16 << 20 : 9;
    quotas.in_all[name.resource] = UINT64_MAX;
  }
  return quotas;
}

}  // namespace

void Require(bool condition, const char* otherwise) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", otherwise);
  std::abort();
}

UniqueFd SparseFile(size_t bytes) {
  UniqueFd file(memfd_create("fuzz", MFD_ALLOW_SEALING));
  Require(ftruncate(file.get(), bytes) == 0 &&
              fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0,
          "cannot make a memfd");
  return file;
}

uint64_t Number(FuzzedDataProvider& input) {
  const auto first = input.ConsumeIntegral<uint8_t>();
  if (first < 192) return first % 8;
  return first < 240 ? input.ConsumeIntegralInRange(0, 5000) : input.ConsumeIntegral<uint64_t>();
}

Daemon::Daemon() : tracker(SmallQuotas()) { allowed.clear(); }

Daemon::~Daemon() {
  Require(queue.Status().jobs.empty(), "a job is left");
  Require(tracker.empty(), "a quota is still charged");
}

void Daemon::Allow(std::span<const std::byte> memory) { allowed.push_back(memory); }

void Daemon::Turn() {
  // A staged operation may be as long as it likes.
  for (int turn = 0; turn < 32; ++turn) {
    const bool advanced = queue.Advance(Time());
    if (!engine.Help() && !advanced) return;
  }
}

}  // namespace gradbus::fuzz

void gradbus::RunKernel(const KernelArgs& args, OpStats& /*stats*/) {
  for (const std::byte* source : args.sources) {
    fuzz::RequireAllowed(source, args.count * SizeOf(args.spec.input_type));
  }
  for (const std::byte* destination : args.destinations) {
    fuzz::RequireAllowed(destination, args.count * SizeOf(args.spec.output_type));
  }
}
