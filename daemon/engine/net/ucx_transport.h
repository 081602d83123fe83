#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "daemon/engine/host/host_engine.h"
#include "daemon/engine/transport.h"
#include "daemon/loop/poller.h"

namespace gradbus::engine {

namespace net {
class Ucx;
class UcxConnections;
}  // namespace net

// Sets the UCX_ variables that the environment leaves unset. Call it before any thread starts.
void PrepareForUcx();

// Loads UCX, or throws why it cannot. Returns the RDMA ports that it would use. Any thread may call
// it.
std::vector<std::string> ProbeUcx();

// Carries operations between nodes over UCX. It loads UCX when a group first spans nodes, and polls
// only the connections that were in use a moment ago. Only the event loop calls it.
class UcxTransport final : public Transport {
 public:
  // Borrows all but `staging`.
  UcxTransport(Poller& poller, HostEngine& host, InterNodeEngine& gpus, StagingGeometry staging);
  ~UcxTransport() override;

  std::unique_ptr<InterNodeExecutor> Open(const plan::Topology& topology, Options options) override;

  // Polls the connections, and returns whether anything happened.
  bool Advance(Time now) { return !connections_.empty() && Advance(now, kPollingTime); }
  // Does the same, but if it returns false the caller may sleep on the poller until NextDeadline().
  bool PrepareToSleep(Time now) { return Advance(now, {}); }
  Time NextDeadline() const;

 private:
  class PolledExecutor;

  static constexpr Milliseconds kPollingTime{1};

  bool Advance(Time now, Milliseconds polling_time);

  Poller& poller_;
  HostEngine& host_;
  InterNodeEngine& gpus_;
  const StagingGeometry staging_;
  std::unique_ptr<net::Ucx> ucx_;
  std::list<net::UcxConnections*> connections_;
};

}  // namespace gradbus::engine
