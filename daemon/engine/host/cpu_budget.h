#pragma once

#include <filesystem>
#include <optional>

namespace gradbus::engine {

// The tightest CPU quota of this process's cgroup and those above it, in CPUs, if there is any.
// Reads `root`/proc/self/cgroup and, for cgroup v1 or v2, `root`/sys/fs/cgroup.
std::optional<double> CgroupCpuQuota(const std::filesystem::path& root);

// How many threads can really run at once: the CPUs in the affinity mask, held to the quota.
int UsableCpus(const std::filesystem::path& root = "/");

}  // namespace gradbus::engine
