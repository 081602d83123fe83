#include "daemon/examination.h"

#include <fmt/ranges.h>
#include <sys/resource.h>

#include <cstdlib>
#include <fstream>

#include "daemon/engine/host/cpu_budget.h"
#include "daemon/engine/net/network.h"
#include "gpu/driver.h"
#include "gpu/nccl.h"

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

bool Exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

Finding OfLimits(const NodeOptions& options) {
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

// Counts the GPUs into `gpus`.
Finding OfDriver(const NodeStatus& status, int& gpus) {
  try {
    const gpu::Driver driver = gpu::Driver::Load();
    driver.Check(driver.cuDeviceGetCount(&gpus), "count the GPUs");
  } catch (const Error& error) {
    if (!Exists("/proc/driver/nvidia")) return {"driver", kSkipped, "no GPU; host memory only"};
    return {"driver", kFailed, error.message(),
            "let the daemon reach libcuda.so.1 and /dev/nvidia*, as nvidia-smi would"};
  }
  for (const engine::GpuStatus& gpu : status.cuda.gpus) {
    if (!gpu.fault.empty()) return {"driver", kFailed, gpu.fault, "restart the daemon"};
  }
  const std::string text = fmt::format("the daemon sees {} GPU{}", gpus, gpus == 1 ? "" : "s");
  if (secure_getenv("CUDA_VISIBLE_DEVICES") == nullptr) return {"driver", kOk, text};
  return {"driver", kWarning, text,
          "start it without CUDA_VISIBLE_DEVICES, or trainers on the others are refused"};
}

Finding OfNccl(const NodeOptions& options, int gpus) try {
  if (gpus == 0) return {"nccl", kSkipped, "no GPU"};
  const int version = gpu::Nccl(options.cuda.nccl_library).version;
  return {"nccl", kOk,
          fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)};
} catch (const Error& error) {
  const bool is_private = options.idle_exit.has_value();
  return {"nccl", gpus > 1 && !is_private ? kFailed : kWarning, error.message(),
          is_private
              ? "none, if a trainer starts the private daemon: it then takes that one's NCCL"
              : "set nccl in the config file; PyTorch's is in site-packages/nvidia/nccl/lib"};
}

Finding OfMps(int gpus) {
  if (gpus == 0) return {"mps", kSkipped, "no GPU"};
  const char* chosen = secure_getenv("CUDA_MPS_PIPE_DIRECTORY");
  const std::string folder = chosen != nullptr ? chosen : "/tmp/nvidia-mps";
  if (Exists(folder + "/control"))
    return {"mps", kOk, fmt::format("its pipes are in {:?}", folder)};
  return {
      "mps", kWarning,
      fmt::format("no pipes in {:?}, so the daemon's kernels and the trainers' take turns", folder),
      "run nvidia-cuda-mps-control -d as the trainers' user, then the daemon as that user too"};
}

Finding OfInterface(const cluster::Options& options) {
  if (options.single_node) return {"interface", kSkipped, "single-node is set"};
  const cluster::Interface chosen = options.interface.value_or(cluster::DefaultInterface());
  const std::string text = fmt::format("{:?} at {}", chosen.name, chosen.address.host);
  if (!chosen.address.loopback()) return {"interface", kOk, text};
  return {"interface", kWarning, text + ", which no other node can reach",
          "set interface to one that they can, or set single-node"};
}

Finding OfUcx(const cluster::Options& options) try {
  if (options.single_node) return {"ucx", kSkipped, "single-node is set"};
  const std::vector<std::string> ports = engine::ProbeUcx();
  if (ports.empty()) return {"ucx", kOk, "TCP"};
  const std::string text = fmt::format("TCP, and RDMA on {}", fmt::join(ports, ", "));
  if (Limit(RLIMIT_MEMLOCK) == RLIM_INFINITY) return {"ucx", kOk, text};
  return {"ucx", kWarning, text,
          "let the daemon lock memory for RDMA: ulimit -l unlimited, or LimitMEMLOCK=infinity"};
} catch (const Error& error) {
  return {"ucx", kWarning, error.message(), "use gradbus's packages, which bring it"};
}

}  // namespace

std::vector<Finding> Examine(const NodeOptions& options, const NodeStatus& status) {
  int gpus = 0;
  // Braces run these in order.
  return {OfLimits(options), OfDriver(status, gpus),       OfNccl(options, gpus),
          OfMps(gpus),       OfInterface(options.cluster), OfUcx(options.cluster)};
}

}  // namespace gradbus
