// The service manager's two protocols, as sd_listen_fds(3) and sd_notify(3) describe them.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "base/unique_fd.h"

namespace gradbus {

struct ActivatedSockets {
  // Throws if the manager has passed any other kind.
  static ActivatedSockets Take();

  std::string path;  // The path of `sessions`.
  UniqueFd sessions;
  UniqueFd control;
};

// Does nothing unless made by FromEnvironment() under a manager. Any thread may call it.
class Notifier {
 public:
  static Notifier FromEnvironment();

  void Send(std::string_view assignments) const;
  // Returns the time within which the manager expects each WATCHDOG=1.
  std::optional<std::chrono::microseconds> watchdog() const { return watchdog_; }

 private:
  std::string address_;
  UniqueFd socket_;
  std::optional<std::chrono::microseconds> watchdog_;
};

}  // namespace gradbus
