#include "daemon/diagnostics/gpu_checks.h"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cstdlib>
#include <optional>
#include <string>

#include "gpu/driver.h"
#include "gpu/nccl.h"

namespace gradbus {
namespace {

using enum Finding::Verdict;

bool Exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

Finding OfDriver(const DaemonStatus& status, size_t gpus) {
  if (!status.cuda.stuck_call.empty()) {
    return {"driver", kFailed, status.cuda.stuck_call, "look at the GPU with nvidia-smi and dmesg"};
  }
  for (const engine::GpuStatus& gpu : status.cuda.gpus) {
    if (!gpu.fault.empty()) return {"driver", kFailed, gpu.fault, "restart the daemon"};
  }
  const std::string text = fmt::format("the daemon sees {} GPU{}", gpus, gpus == 1 ? "" : "s");
  if (secure_getenv("CUDA_VISIBLE_DEVICES") == nullptr) return {"driver", kOk, text};
  return {"driver", kWarning, text,
          "start it without CUDA_VISIBLE_DEVICES, or trainers on the others are refused"};
}

// `needed` says that even a job on one node may use NCCL.
Finding OfNccl(const DaemonOptions& options, bool needed) {
  std::optional<gpu::Nccl> nccl;
  try {
    nccl.emplace(options.cuda.nccl_library);
    if (!options.cluster.single_node) nccl->CheckFitForNodes();
    return {"nccl", kOk, nccl->VersionText()};
  } catch (const Error& error) {
    const bool is_private = options.idle_exit.has_value();
    return {"nccl", needed && !is_private && !nccl ? kFailed : kWarning, error.message(),
            is_private
                ? "none, if a trainer starts the private daemon: it then takes that one's NCCL"
                : "set nccl in the config file; PyTorch's is in site-packages/nvidia/nccl/lib"};
  }
}

// NCCL learns the topology from it.
Finding OfNvml(bool needed) {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto call = [library](const char* name) {
    auto* function = reinterpret_cast<int (*)()>(dlsym(library, name));
    return function != nullptr ? function() : -1;
  };
  const int result = library != nullptr ? call("nvmlInit_v2") : -1;
  if (result == 0) {
    call("nvmlShutdown");
    return {"nvml", kOk, "it starts"};
  }
  return {"nvml", needed ? kFailed : kWarning,
          library == nullptr ? "NCCL needs libnvidia-ml.so.1, which does not load"
                             : fmt::format("NCCL needs NVML, which fails with error {}", result),
          "make nvidia-smi work where the daemon runs; in a container, set "
          "NVIDIA_DRIVER_CAPABILITIES=compute,utility"};
}

Finding OfSharedMemory(size_t gpus) {
  // NCCL takes so much for each GPU of a communicator that uses the network, and a sharded job has
  // several of those.
  constexpr uint64_t kMegabytesEach = 34;
  constexpr uint64_t kCommunicators = 4;
  const uint64_t needed = kMegabytesEach * kCommunicators * gpus;
  struct statvfs space{};
  const bool writable = access("/dev/shm", W_OK) == 0 && statvfs("/dev/shm", &space) == 0;
  const uint64_t free = space.f_bavail * space.f_frsize / 1'000'000;
  const std::string text = writable ? fmt::format("/dev/shm has {} MB free", free)
                                    : std::string("/dev/shm is not writable");
  if (free >= needed) return {"shm", kOk, text};
  return {"shm", kWarning, fmt::format("{}, and NCCL may need {} MB there", text, needed),
          "give the daemon a larger /dev/shm: docker run --shm-size, or an emptyDir in memory"};
}

std::vector<std::string> PairsWithoutPeerAccess(const gpu::Driver& cu, int gpus) {
  std::vector<std::string> apart;
  for (int from = 0; from < gpus; ++from) {
    for (int to = from + 1; to < gpus; ++to) {
      int can = 0;
      cu.cuDeviceCanAccessPeer(&can, from, to);
      if (can == 0) apart.push_back(fmt::format("{} and {}", from, to));
    }
  }
  return apart;
}

Finding OfPeerAccess(const std::vector<std::string>& apart, size_t gpus) {
  if (gpus == 1) return {"peer-access", kSkipped, "one GPU"};
  if (apart.empty()) return {"peer-access", kOk, "every GPU reaches every other"};
  return {"peer-access", kWarning,
          fmt::format("NCCL carries the data, through host memory, between GPUs {}",
                      fmt::join(apart, ", ")),
          "see nvidia-smi topo -p2p r, and keep a job on GPUs that reach each other"};
}

// Either choice has a cost, so neither is a warning.
Finding OfMps() {
  const char* chosen = secure_getenv("CUDA_MPS_PIPE_DIRECTORY");
  const std::string folder = chosen != nullptr ? chosen : "/tmp/nvidia-mps";
  if (Exists(folder + "/control")) {
    return {"mps", kOk,
            fmt::format("its pipes are in {:?}: kernels overlap, but a killed trainer can hang or "
                        "corrupt every process on its GPU",
                        folder)};
  }
  return {
      "mps", kOk,
      fmt::format("no pipes in {:?}: a killed trainer harms nobody, but the daemon's kernels and "
                  "the trainers' take turns",
                  folder)};
}

}  // namespace

std::vector<Finding> CheckGpus(const DaemonOptions& options, const DaemonStatus& status) try {
  const gpu::Driver cu = gpu::Driver::Load();
  const size_t gpus = cu.Uuids().size();
  const std::vector<std::string> apart = PairsWithoutPeerAccess(cu, static_cast<int>(gpus));
  return {OfDriver(status, gpus), OfNccl(options, !apart.empty()), OfNvml(!apart.empty()),
          OfSharedMemory(gpus),   OfPeerAccess(apart, gpus),       OfMps()};
} catch (const Error& error) {
  std::vector<Finding> findings = {{"driver", kSkipped, "no GPU; host memory only"}};
  if (Exists("/proc/driver/nvidia")) {
    findings[0] = {"driver", kFailed, error.message(),
                   "let the daemon reach libcuda.so.1 and /dev/nvidia*, as nvidia-smi would"};
  }
  for (const char* name : {"nccl", "nvml", "shm", "peer-access", "mps"}) {
    findings.push_back({name, kSkipped, "no GPU"});
  }
  return findings;
}

}  // namespace gradbus
