#include "daemon/engine/host/cpu_budget.h"

#include <absl/strings/str_split.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

namespace gradbus::engine {
namespace {

namespace fs = std::filesystem;

// "No quota" is spelled "max" in v2 and -1 in v1. Neither reads as a positive number.
std::optional<double> QuotaOf(const fs::path& cgroup, bool v2) {
  double quota = 0;
  double period = 0;
  if (v2) {
    std::ifstream(cgroup / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(cgroup / "cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

}  // namespace

std::optional<double> CgroupCpuQuota(const fs::path& root) {
  std::optional<double> tightest;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // hierarchy:controllers:path, with no controllers in v2.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool v2 = fields[1].empty();
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (!v2 && std::ranges::count(controllers, "cpu") == 0) continue;

    // Ends at the mount itself, which in a container is the container's own cgroup.
    const fs::path mount = root / "sys/fs/cgroup" / (v2 ? "" : "cpu");
    for (fs::path path = fs::path(fields[2]).relative_path();; path = path.parent_path()) {
      if (const auto quota = QuotaOf(mount / path, v2)) {
        tightest = std::min(*quota, tightest.value_or(*quota));
      }
      if (path.empty()) break;
    }
  }
  return tightest;
}

int UsableCpus(const fs::path& root) {
  cpu_set_t mask;
  const int cpus = sched_getaffinity(0, sizeof(mask), &mask) == 0
                       ? CPU_COUNT(&mask)
                       : static_cast<int>(std::thread::hardware_concurrency());
  // Rounding down keeps the daemon from being throttled in the middle of an operation.
  const double allowed = std::floor(CgroupCpuQuota(root).value_or(cpus));
  return std::max(1, static_cast<int>(std::min<double>(cpus, allowed)));
}

}  // namespace gradbus::engine
