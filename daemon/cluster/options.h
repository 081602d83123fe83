#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/clock.h"
#include "base/tls_files.h"
#include "daemon/cluster/network_interface.h"

namespace gradbus::cluster {

struct Options {
  bool single_node = false;
  uint64_t daemon = 0;  // Identifies this daemon among others, even across a restart.
  std::string node_name;
  // If this is empty, each job uses the interface that leads to its other nodes.
  std::optional<NetworkInterface> interface;
  // If this is set, the daemon listens all the time. Port 0 is any.
  std::optional<uint16_t> port;
  Milliseconds timeout{};       // How long a node may stay silent before it counts as lost.
  std::optional<TlsFiles> tls;  // The contents of the files.
};

}  // namespace gradbus::cluster
