#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/clock.h"
#include "base/net_address.h"
#include "base/tls_files.h"

namespace gradbus::config {

// The parsed value of every key. config/keys.cc has their meanings and defaults. 0 means "auto".
struct Settings {
  std::string socket;
  uint64_t threads = 0;
  uint64_t chunk_bytes = 0;
  Milliseconds drain_timeout{};

  std::string nccl;
  uint64_t gpu_buffer_bytes = 0;
  bool always_nccl = false;
  bool always_copy = false;
  bool require_gpu = false;
  Milliseconds gpu_timeout{};

  uint64_t max_clients = 0;
  uint64_t max_groups = 0;
  uint64_t max_buffers = 0;
  uint64_t max_mapped_bytes = 0;
  uint64_t max_gpu_bytes = 0;
  uint64_t max_descriptors = 0;
  uint64_t max_queued_tensors = 0;

  std::string interface;
  std::optional<uint16_t> peer_port;
  Milliseconds peer_timeout{};
  std::string node_name;
  std::string host_transport;
  TlsFiles peer_tls;
  bool trusted_network = false;
  bool single_node = false;

  std::optional<uint32_t> admin_group;
  NetAddress control_address;
  TlsFiles control_tls;

  NetAddress metrics_address;
  std::string log_level;
  std::string log_format;
};

}  // namespace gradbus::config
