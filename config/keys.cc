#include "config/keys.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <grp.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"
#include "base/setting_names.h"
#include "config/values.h"
#include "shm/endpoint.h"

namespace gradbus::config {
namespace {

using enum Key::Applies;
using Text = std::string_view;

constexpr uint64_t kPage = 4096;
constexpr Bounds<uint64_t> kAnyQuota = {1, uint64_t{1} << 60};
constexpr Milliseconds kWeek = std::chrono::weeks(1);
constexpr std::array<Text, 4> kLogLevels = {"info", "warning", "warn", "error"};
constexpr std::array<Text, 3> kHostTransports = {"auto", "tcp", "ucx"};
constexpr std::array<Text, 2> kLogFormats = {"text", "json"};

std::string OrAuto(decltype(ReadCount) read, Text text, Bounds<uint64_t> bounds, uint64_t& number) {
  number = 0;
  return absl::EqualsIgnoreCase(text, "auto") ? "auto" : read(text, bounds, number);
}

std::string ReadChunkSize(Text text, Settings& settings) {
  std::string size = ReadSize(text, {kPage, uint64_t{64} << 20}, settings.chunk_bytes);
  if (settings.chunk_bytes % kPage == 0) return size;
  Throw(ErrorCode::kInvalidArgument, "{} bytes is no multiple of 4KiB; the nearest is {}",
        settings.chunk_bytes, SizeText((settings.chunk_bytes + (kPage / 2)) / kPage * kPage));
}

std::string ReadPeerPort(Text text, Settings& settings) {
  uint64_t port = 0;
  std::string digits = ReadCount(text, {0, UINT16_MAX}, port);
  settings.peer_port = port;
  return digits;
}

std::string ReadAdminGroup(Text text, Settings& settings) {
  std::string name(text);
  uint64_t number = 0;
  if (std::ranges::all_of(text, absl::ascii_isdigit)) {
    name = ReadCount(text, {0, UINT32_MAX - 1}, number);
  } else {
    group entry{};
    group* found = nullptr;
    std::vector<char> members(size_t{1} << 20);
    getgrnam_r(name.c_str(), &entry, members.data(), members.size(), &found);
    if (found == nullptr) {
      Throw(ErrorCode::kInvalidArgument, "no group is called {:?}; create it, or give its number",
            name);
    }
    number = entry.gr_gid;
  }
  settings.admin_group = number;
  return name;
}

std::string ReadLogLevel(Text text, Settings& settings) {
  if (ReadChoice(text, kLogLevels, settings.log_level) == "warn") settings.log_level = "warning";
  return settings.log_level;
}

template <auto kField>
std::string Plain(Text text, Settings& settings) {
  return settings.*kField = text;
}

template <auto kFiles, auto kFile>
std::string Pem(Text text, Settings& settings) {
  return (settings.*kFiles).*kFile = text;
}

template <auto kField>
std::string Switch(Text text, Settings& settings) {
  return ReadSwitch(text, settings.*kField);
}

template <auto kField>
std::string Endpoint(Text text, Settings& settings) {
  return ReadEndpoint(text, settings.*kField);
}

template <auto kField, int kMinMilliseconds>
std::string Timeout(Text text, Settings& settings) {
  return ReadDuration(text, {Milliseconds(kMinMilliseconds), kWeek}, settings.*kField);
}

template <auto kField, auto kRead = ReadCount>
std::string Quota(Text text, Settings& settings) {
  return kRead(text, kAnyQuota, settings.*kField);
}

template <auto kField, auto kRead = ReadCount>
std::string QuotaOrAuto(Text text, Settings& settings) {
  return OrAuto(kRead, text, kAnyQuota, settings.*kField);
}

constexpr Text kDaemon = "The daemon";
constexpr Text kGpus = "GPUs";
constexpr Text kQuotas = "Quotas of each user";
constexpr Text kNodes = "Other nodes";
constexpr Text kControl = "Control";
constexpr Text kMonitoring = "Monitoring";

constexpr auto kKeys = std::to_array<Key>({
    {kDaemon, "socket", "PATH", shm::kSystemSocket, kAtRestart,
     "The socket where trainers connect. The daemon also creates PATH.grpc and PATH.lock",
     Plain<&Settings::socket>},
    {kDaemon, "threads", "NUMBER", "auto", kAtRestart,
     "How many threads reduce. With auto, one for each CPU that the daemon may use, up to 16 for "
     "each NUMA node",
     [](Text text, Settings& settings) {
       return OrAuto(ReadCount, text, {1, 1024}, settings.threads);
     }},
    {kDaemon, "chunk-size", "SIZE", "256KiB", kAtRestart,
     "How much is reduced or staged in one step: a multiple of 4KiB, up to 64MiB", ReadChunkSize},
    {kDaemon, "drain-timeout", "DURATION", "1m", kAtOnce,
     "How long jobs may keep running after SIGTERM", Timeout<&Settings::drain_timeout, 0>},

    {kGpus, "nccl", "LIBRARY", "libnccl.so.2", kAtRestart,
     "The NCCL library to load, for GPUs on different nodes or without peer access",
     Plain<&Settings::nccl>},
    {kGpus, "gpu-timeout", "DURATION", "2m", kAtRestart,
     "How long a kernel, a copy, or a call into CUDA or NCCL, may take",
     Timeout<&Settings::gpu_timeout, 1>},
    {kGpus, "gpu-buffer-size", "SIZE", "256MiB", kAtRestart,
     "The memory on each GPU for other GPUs' inputs to a reduction, from 2MiB to 64GiB. With less, "
     "fewer are in flight",
     [](Text text, Settings& settings) {
       return ReadSize(text, {uint64_t{2} << 20, uint64_t{64} << 30}, settings.gpu_buffer_bytes);
     }},
    {kGpus, "always-nccl", "BOOL", "false", kAtRestart,
     "Use NCCL even for ranks that share one GPU, to test that path",
     Switch<&Settings::always_nccl>},
    {kGpus, "always-copy", "BOOL", "false", kAtRestart,
     "In groups of up to 8 ranks on one GPU, copy as if each had its own, to test that path",
     Switch<&Settings::always_copy>},
    {kGpus, "require-gpu", "BOOL", "false", kAtRestart,
     "Refuse to start unless the daemon sees a GPU", Switch<&Settings::require_gpu>},

    {kQuotas, "max-clients", "NUMBER", "1024", kAtOnce, "Connected clients. A process needs one",
     Quota<&Settings::max_clients>},
    {kQuotas, "max-groups", "NUMBER", "4096", kAtOnce,
     "Ranks, counted once for each group that they are in", Quota<&Settings::max_groups>},
    {kQuotas, "max-buffers", "NUMBER", "32768", kAtOnce, "Allocations, on the host and on GPUs",
     Quota<&Settings::max_buffers>},
    {kQuotas, "max-mapped-bytes", "SIZE", "auto", kAtOnce,
     "Shared memory, including snapshots and 5MiB for each rank in a group. With auto, the "
     "machine's memory and swap",
     QuotaOrAuto<&Settings::max_mapped_bytes, ReadSize>},
    {kQuotas, "max-gpu-bytes", "SIZE", "8TiB", kAtOnce, "GPU memory that the daemon has mapped",
     Quota<&Settings::max_gpu_bytes, ReadSize>},
    {kQuotas, "max-descriptors", "NUMBER", "auto", kAtOnce,
     "File descriptors in the daemon: three for each client, plus those of snapshots and of a "
     "GPU import. With auto, half of the daemon's limit, up to 16384",
     QuotaOrAuto<&Settings::max_descriptors>},
    {kQuotas, "max-queued-tensors", "NUMBER", "4194304", kAtOnce,
     "Tensors, counting the longest list that each rank has had at the head of its queue",
     Quota<&Settings::max_queued_tensors>},

    {kNodes, "interface", "NAME", "", kAtRestart,
     "The network interface to use, by name, address or host name. The default is the one that "
     "routes to a job's other nodes",
     Plain<&Settings::interface>},
    {kNodes, "peer-port", "PORT", "", kAtRestart,
     "The port on which to always listen for other daemons and their data; 0 picks a free one. By "
     "default the daemon listens only while a job needs it",
     ReadPeerPort},
    {kNodes, "peer-timeout", "DURATION", "10s", kAtRestart,
     "How long a node may stay silent before it counts as lost. If two daemons differ, the shorter "
     "time applies",
     Timeout<&Settings::peer_timeout, 100>},
    {kNodes, "node-name", "NAME", "", kAtRestart,
     "This node's name in messages. The default is the host name", Plain<&Settings::node_name>},
    {kNodes, "host-transport", "NAME", "auto", kAtRestart,
     "What carries host tensors between nodes: tcp, ucx or auto. With auto, it is UCX if all nodes "
     "have RDMA, and otherwise TCP",
     [](Text text, Settings& settings) {
       return ReadChoice(text, kHostTransports, settings.host_transport);
     }},
    {kNodes, "tls-cert", "PATH", "", kAtRestart,
     "This daemon's certificate, issued for the name gradbusd",
     Pem<&Settings::peer_tls, &TlsFiles::certificate>},
    {kNodes, "tls-key", "PATH", "", kAtRestart, "The private key of tls-cert",
     Pem<&Settings::peer_tls, &TlsFiles::key>},
    {kNodes, "tls-ca", "PATH", "", kAtRestart,
     "The authority that signs every daemon's certificate",
     Pem<&Settings::peer_tls, &TlsFiles::authority>},
    {kNodes, "trusted-network", "BOOL", "false", kAtRestart,
     "Let NCCL and RDMA carry tensors unencrypted although TLS is set. Every node of a job needs "
     "it",
     Switch<&Settings::trusted_network>},
    {kNodes, "single-node", "BOOL", "false", kAtRestart,
     "Never connect to other daemons or listen for them", Switch<&Settings::single_node>},

    {kControl, "admin-group", "GROUP", "", kAtOnce,
     "The Unix group whose members administer the daemon, as root and the daemon's user do",
     ReadAdminGroup},
    {kControl, "control-address", "HOST:PORT", "", kAtRestart,
     "An address at which to serve the control service over TCP, with mutual TLS",
     Endpoint<&Settings::control_address>},
    {kControl, "control-tls-cert", "PATH", "", kAtRestart,
     "The certificate for control-address, issued for the name gradbusd",
     Pem<&Settings::control_tls, &TlsFiles::certificate>},
    {kControl, "control-tls-key", "PATH", "", kAtRestart, "The private key of control-tls-cert",
     Pem<&Settings::control_tls, &TlsFiles::key>},
    {kControl, "control-tls-ca", "PATH", "", kAtRestart,
     "The authority whose certificates identify administrators at control-address",
     Pem<&Settings::control_tls, &TlsFiles::authority>},

    {kMonitoring, "metrics-address", "HOST:PORT", "", kAtRestart,
     "An address at which to serve Prometheus metrics, over plain HTTP",
     Endpoint<&Settings::metrics_address>},
    {kMonitoring, "log-level", "LEVEL", "info", kAtOnce, "One of info, warning and error",
     ReadLogLevel},
    {kMonitoring, "log-format", "FORMAT", "text", kAtRestart, "Either text or json",
     [](Text text, Settings& settings) {
       return ReadChoice(text, kLogFormats, settings.log_format);
     }},
});

static_assert(std::ranges::equal(kKeys, kSettingNames,
                                 [](const Key& key, const SettingName& setting) {
                                   return key.name == setting.name &&
                                          setting.is_path ==
                                              (key.type == "PATH" || key.type == "LIBRARY");
                                 }),
              "base/setting_names.h must list the same keys, in the same order");

}  // namespace

std::string Key::variable() const { return SettingVariable(name); }

std::span<const Key> Keys() { return kKeys; }

const Key& FindKey(std::string_view name) {
  std::string plain = absl::AsciiStrToLower(absl::StripAsciiWhitespace(name));
  std::ranges::replace(plain, '_', '-');
  std::vector<std::string_view> names;
  for (const Key& key : kKeys) {
    if (key.name == plain) return key;
    names.push_back(key.name);
  }
  Throw(ErrorCode::kInvalidArgument, "no key is called {:?}; did you mean {}?", name,
        Nearest(plain, names));
}

}  // namespace gradbus::config
