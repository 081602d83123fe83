// The daemon's flags about other nodes.
#pragma once

#include <CLI/CLI.hpp>
#include <cmath>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

#include "daemon/cluster/options.h"

namespace gradbus {

class PeerFlags {
 public:
  // Private daemons take no flags, so each has a variable too.
  void Define(CLI::App& app) {
    const auto add = [&](const char* flag, auto& value, const char* variable, const char* type,
                         const char* help) {
      return app.add_option(flag, value, help)
          ->envname(variable)
          ->type_name(type)
          ->group("Other nodes");
    };
    add("--interface", interface_, "GRADBUS_INTERFACE", "NAME",
        "The network interface, or its address; by default the route to the job's other nodes");
    CLI::Option* port =
        add("--peer-port", port_, "GRADBUS_PEER_PORT", "PORT",
            "Always listen for other daemons there; by default any port, and only while needed");
    add("--peer-timeout", timeout_seconds_, "GRADBUS_PEER_TIMEOUT", "SECONDS",
        "Within which a silent node is given up")
        ->check(CLI::Range(0.1, 1e6).description(""))
        ->capture_default_str();
    add("--node-name", node_name_, "GRADBUS_NODE_NAME", "NAME",
        "For messages; by default the host name");
    const std::array tls = {
        add("--tls-cert", tls_.certificate, "GRADBUS_TLS_CERT", "FILE",
            "This daemon's certificate, for the name gradbusd"),
        add("--tls-key", tls_.key, "GRADBUS_TLS_KEY", "FILE", "Its private key"),
        add("--tls-ca", tls_.authority, "GRADBUS_TLS_CA", "FILE",
            "The authority that signs every daemon's")};
    for (CLI::Option* option : tls) {
      for (CLI::Option* other : tls) {
        if (other != option) option->needs(other);
      }
    }
    app.add_flag("--single-node", single_node_, "Never meet other daemons")
        ->group("Other nodes")
        ->excludes(port);
  }

  // Throws if a flag names what cannot be used.
  cluster::Options Read(uint64_t daemon) const {
    cluster::Options options;
    options.single_node = single_node_;
    options.daemon = daemon;
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    options.node_name = node_name_.empty() ? host.data() : node_name_;
    const std::string interface = CLI::detail::trim_copy(interface_);
    if (!interface.empty()) options.interface = cluster::ChooseInterface(interface);
    options.port = port_;
    options.timeout = Milliseconds(std::llround(timeout_seconds_ * 1000));
    if (!tls_.key.empty())
      options.tls = {Contents(tls_.certificate), Contents(tls_.key), Contents(tls_.authority)};
    return options;
  }

 private:
  static std::string Contents(const std::string& path) {
    std::ostringstream text;
    if (!(text << std::ifstream(path).rdbuf())) {
      Throw(ErrorCode::kInvalidArgument, "cannot read {:?}, or it is empty; name a PEM file", path);
    }
    return text.str();
  }

  std::string interface_;
  std::optional<uint16_t> port_;
  double timeout_seconds_ = 10;
  std::string node_name_;
  cluster::Tls tls_;  // Paths.
  bool single_node_ = false;
};

}  // namespace gradbus
