#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "daemon/engine/host/host_engine.h"
#include "daemon/plan/crossing.h"
#include "daemon/poller.h"

namespace gradbus::engine {

namespace net {
class Ucx;
}

// Sets the UCX_ variables that the environment leaves unset. Call it before any thread starts.
void PrepareForUcx();

// Loads UCX, or throws why it cannot. Returns the RDMA ports that it would use. Any thread may call
// it.
std::vector<std::string> ProbeUcx();

// Carries operations between nodes. It loads UCX when a group first spans them, and polls only the
// links that were in use a moment ago. Only the event loop calls it.
class Network final : public plan::Fabric {
 public:
  // Borrows all but `staging`.
  Network(Poller& poller, HostEngine& host, plan::FarExecutor& gpus, StagingGeometry staging);
  ~Network() override;

  std::unique_ptr<plan::Crossing> Open(const plan::Layout& layout, const plan::Path& path) override;

  // Returns whether anything happened.
  bool Advance(Time now) { return !members_.empty() && Advance(now, kWakefulness); }
  // The same, but if it returns false, the caller may sleep on the poller until NextDeadline().
  bool Doze(Time now) { return Advance(now, {}); }
  Time NextDeadline() const;

 private:
  class Member;

  static constexpr Milliseconds kWakefulness{1};

  bool Advance(Time now, Milliseconds wakefulness);

  Poller& poller_;
  HostEngine& host_;
  plan::FarExecutor& gpus_;
  const StagingGeometry staging_;
  std::unique_ptr<net::Ucx> ucx_;
  std::list<Member*> members_;
};

}  // namespace gradbus::engine
