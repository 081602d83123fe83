#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "daemon/diagnostics/daemon_status.h"

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace gradbus {

// Serves /metrics, on threads of its own. Between scrapes it does nothing.
class Metrics {
 public:
  // Returns the daemon's status, or nothing if it is stopping.
  using Source = std::function<std::optional<DaemonStatus>()>;

  // Throws if it cannot listen.
  Metrics(NetAddress address, Source source);
  ~Metrics();

  const NetAddress& address() const { return address_; }

 private:
  NetAddress address_;
  const std::shared_ptr<prometheus::Collectable> collector_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace gradbus
