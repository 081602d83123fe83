#include "daemon/diagnostics/doctor_checks.h"

#include <fmt/ranges.h>
#include <sys/resource.h>

#include <fstream>

#include "daemon/diagnostics/gpu_checks.h"
#include "daemon/engine/host/cpu_budget.h"
#include "daemon/engine/net/network_transport.h"

namespace gradbus {
namespace {

using enum Finding::Verdict;

// The default quota of clients takes three quarters of these.
constexpr rlim_t kEnoughFiles = 4096;
constexpr uint64_t kEnoughMappings = 65530;

rlim_t Limit(int resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

Finding OfLimits(const DaemonOptions& options) {
  const rlim_t files = Limit(RLIMIT_NOFILE);
  uint64_t mappings = kEnoughMappings;
  std::ifstream("/proc/sys/vm/max_map_count") >> mappings;
  const int cpus = engine::UsableCpus();
  const std::string text = fmt::format("{} open files, {} mappings, {} threads on {} CPUs", files,
                                       mappings, options.threads, cpus);
  const char* fix = "";
  if (files < kEnoughFiles) {
    fix = "raise the daemon's limit on open files to 4096 or more: ulimit -n, or LimitNOFILE=";
  } else if (mappings < kEnoughMappings) {
    fix = "run sysctl vm.max_map_count=65530, and restart the daemon";
  } else if (Limit(RLIMIT_AS) != RLIM_INFINITY) {
    fix = "lift the limit on its address space, which holds all its clients' buffers: ulimit -v";
  } else if (options.threads > cpus) {
    fix = "set threads to auto, or give the daemon more CPUs";
  }
  return {"limits", *fix == '\0' ? kOk : kWarning, text, fix};
}

Finding OfInterface(const cluster::Options& options) {
  if (options.single_node) return {"interface", kSkipped, "single-node is set"};
  const cluster::NetworkInterface chosen = options.interface.value_or(cluster::DefaultInterface());
  const std::string text = fmt::format("{:?} at {}", chosen.name, chosen.address.host);
  if (!chosen.address.loopback()) return {"interface", kOk, text};
  return {"interface", kWarning, text + ", which no other node can reach",
          "set interface to one that they can, or set single-node"};
}

Finding OfUcx(const DaemonOptions& options) try {
  if (options.cluster.single_node) return {"ucx", kSkipped, "single-node is set"};
  if (options.network.host_transport == engine::net::Options::HostTransport::kTcp)
    return {"ucx", kSkipped, "host-transport is tcp"};
  if (!options.network.allows_plain_text())
    return {"ucx", kSkipped, "TLS does not cover RDMA, and trusted-network is not set"};
  const std::vector<std::string> ports = engine::ProbeUcx();
  if (ports.empty()) return {"ucx", kOk, "there is no RDMA port, so host memory goes over TCP"};
  const std::string text = fmt::format("RDMA on {}", fmt::join(ports, ", "));
  if (Limit(RLIMIT_MEMLOCK) == RLIM_INFINITY) return {"ucx", kOk, text};
  return {"ucx", kWarning, text,
          "let the daemon lock memory for RDMA: ulimit -l unlimited, or LimitMEMLOCK=infinity"};
} catch (const Error& error) {
  return {"ucx", kWarning, error.message(), "use gradbus's packages, which bring it"};
}

}  // namespace

std::vector<Finding> RunDoctorChecks(const DaemonOptions& options, const DaemonStatus& status) {
  std::vector<Finding> findings = CheckGpus(options, status);
  findings.insert(findings.begin(), OfLimits(options));
  findings.insert(findings.end(), {OfInterface(options.cluster), OfUcx(options)});
  return findings;
}

}  // namespace gradbus
