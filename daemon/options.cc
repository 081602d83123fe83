#include "daemon/options.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "config/file.h"
#include "daemon/engine/host/cpu_budget.h"
#include "daemon/loop/numa_topology.h"
#include "daemon/os/log.h"
#include "shm/endpoint.h"

namespace gradbus {
namespace {

// Memory bandwidth runs out before more threads than this help, on each NUMA node.
constexpr int kMaxThreadsByDefault = 16;
constexpr uint32_t kStagingSlots = 8;
constexpr uint64_t kStepsPerNcclBuffer = 256;
constexpr uint64_t kMaxNcclBuffer = uint64_t{64} << 20;

cluster::Options ClusterOf(const config::Settings& settings, const std::string& socket) {
  cluster::Options options;
  options.single_node = settings.single_node;
  options.daemon = shm::DaemonAddress(socket);
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  options.node_name = settings.node_name.empty() ? host.data() : settings.node_name;
  if (!settings.interface.empty()) options.interface = cluster::ChooseInterface(settings.interface);
  options.port = settings.peer_port;
  options.timeout = settings.peer_timeout;
  if (!settings.peer_tls.key.empty()) options.tls = config::ReadTls(settings.peer_tls);
  return options;
}

engine::net::Options NetworkOf(const config::Settings& settings, const DaemonOptions& daemon) {
  using enum engine::net::Options::HostTransport;
  engine::net::Options options = {
      daemon.hello.staging,  settings.host_transport == "tcp" ? kTcp : kAuto,
      daemon.cluster.tls,    settings.trusted_network,
      settings.peer_timeout, [](std::string_view text) { Log(LogLevel::kWarning, text); }};
  if (settings.host_transport != "ucx") return options;
  if (!options.allows_plain_text()) {
    Throw(ErrorCode::kInvalidArgument,
          "host-transport is ucx, which TLS does not cover; set it to auto, or set trusted-network "
          "if nobody can read that network");
  }
  options.host_transport = kUcx;
  return options;
}

}  // namespace

DaemonOptions DaemonOptions::Of(const config::Settings& settings, const std::string& socket) {
  DaemonOptions options;
  options.threads = settings.threads != 0
                        ? static_cast<int>(settings.threads)
                        : std::min(engine::UsableCpus(),
                                   kMaxThreadsByDefault * NumaTopology::OfMachine().nodes());
  options.cluster = ClusterOf(settings, socket);
  options.hello = {options.cluster.daemon,
                   {kStagingSlots, static_cast<uint32_t>(settings.chunk_bytes)}};
  options.network = NetworkOf(settings, options);
  options.cuda = {
      .nccl_library = settings.nccl,
      .always_nccl = settings.always_nccl,
      .always_copy = settings.always_copy,
      .timeout = settings.gpu_timeout,
      .step_bytes = settings.chunk_bytes,
      .copy_buffer_bytes = settings.gpu_buffer_bytes,
      .nccl_buffer_bytes = std::min(kMaxNcclBuffer, kStepsPerNcclBuffer * settings.chunk_bytes),
      .require_gpu = settings.require_gpu,
      .log = [](std::string_view text) { Log(LogLevel::kInfo, text); },
      .log_error =
          [](std::string_view text) {
            // The process may be about to exit.
            Log(LogLevel::kError, text);
            FlushLog();
          },
  };
  if (!settings.control_tls.key.empty())
    options.control = {settings.control_address, config::ReadTls(settings.control_tls)};
  options.metrics_address = settings.metrics_address;
  return options;
}

session::Quotas QuotasOf(const config::Settings& settings) {
  using enum session::Resource;
  session::Quotas quotas = session::Quotas::OfMachine();
  for (const auto& [resource, quota] : {std::pair(kClients, settings.max_clients),
                                        {kGroups, settings.max_groups},
                                        {kBuffers, settings.max_buffers},
                                        {kMappedBytes, settings.max_mapped_bytes},
                                        {kGpuBytes, settings.max_gpu_bytes},
                                        {kDescriptors, settings.max_descriptors},
                                        {kQueuedTensors, settings.max_queued_tensors}}) {
    if (quota != 0) quotas.per_user[resource] = quota;
  }
  return quotas;
}

}  // namespace gradbus
