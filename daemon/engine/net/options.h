#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "base/clock.h"
#include "base/steps.h"
#include "base/tls_files.h"

namespace gradbus::engine::net {

struct Options {
  // What carries host memory. Messages and agreement always go over TCP.
  enum class HostTransport : uint8_t { kAuto, kTcp, kUcx };

  // Whether tensors may travel where TLS does not reach.
  bool allows_plain_text() const { return !tls || trusted_network; }

  StagingGeometry staging;
  HostTransport host_transport = HostTransport::kAuto;
  std::optional<TlsFiles> tls;  // The contents of the files.
  bool trusted_network = false;
  Milliseconds timeout{};  // How long a connection may take to prove itself.
  std::function<void(std::string_view)> warn;
};

}  // namespace gradbus::engine::net
