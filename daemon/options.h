// Turns the settings into what each part of the daemon takes.
#pragma once

#include <optional>
#include <string>

#include "config/settings.h"
#include "daemon/cluster/options.h"
#include "daemon/control/service.h"
#include "daemon/engine/cuda/options.h"
#include "daemon/engine/net/options.h"
#include "daemon/session/session.h"

namespace gradbus {

struct DaemonOptions {
  // Reads files and may wait for a name server. Throws if a setting names what cannot be used.
  static DaemonOptions Of(const config::Settings& settings, const std::string& socket);

  int threads = 1;
  session::HelloInfo hello;
  engine::cuda::Options cuda;
  engine::net::Options network;
  cluster::Options cluster;
  std::optional<control::TcpOptions> control;
  NetAddress metrics_address;
  std::optional<Milliseconds> idle_exit;  // How long to outlive the last client.
};

session::Quotas QuotasOf(const config::Settings& settings);

}  // namespace gradbus
