#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/clock.h"
#include "base/net_address.h"
#include "base/unique_fd.h"

namespace gradbus::cluster {

// Knocks at an address until something listens there. gRPC would back off for seconds, and would
// not tell a host that is not up yet from one that it cannot talk to.
class Dialer {
 public:
  explicit Dialer(NetAddress address) : address_(std::move(address)) {}

  // Returns whether a connection has just succeeded. Otherwise call it again at next().
  bool Knock(Time now);
  Time next() const { return next_; }
  // Why the last attempt failed.
  const std::string& obstacle() const { return obstacle_; }
  // Reports a failure that came after a successful knock.
  void Fail(std::string obstacle, Time now);

 private:
  const NetAddress address_;
  UniqueFd attempt_;
  Time attempted_;
  Time next_;
  Clock::duration pause_{};
  std::string obstacle_ = "no answer";
};

}  // namespace gradbus::cluster
