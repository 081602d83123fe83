#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/clock.h"
#include "daemon/cluster/interface.h"

namespace gradbus::cluster {

// The contents of PEM files.
struct Tls {
  std::string certificate;
  std::string key;
  std::string authority;
};

struct Options {
  bool single_node = false;
  uint64_t daemon = 0;  // Tells this daemon from others. It survives a restart.
  std::string node_name;
  std::optional<Interface> interface;  // Without one, each job takes the route to its peers.
  std::optional<uint16_t> port;        // With one, even 0 for any, it always listens.
  Milliseconds timeout{};              // Within which a silent peer is given up.
  std::optional<Tls> tls;
};

}  // namespace gradbus::cluster
