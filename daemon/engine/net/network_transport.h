#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/auth/tls.h"
#include "daemon/engine/host/host_engine.h"
#include "daemon/engine/net/options.h"
#include "daemon/engine/transport.h"
#include "daemon/loop/poller.h"

namespace gradbus::engine {

namespace net {
class DataHandshake;
class Ucx;
class UcxEndpoints;
}  // namespace net

// Sets the UCX_ variables that the environment leaves unset. Call it before any thread starts.
void PrepareForUcx();

// Loads UCX, or throws why it cannot. Returns the RDMA ports that it would use. Any thread may call
// it.
std::vector<std::string> ProbeUcx();

// Carries operations between nodes over TCP, and their bulk data over UCX where all nodes have
// RDMA. It polls only while a connection was in use a moment ago. Only the event loop calls it.
class NetworkTransport final : public Transport {
 public:
  // Borrows all but `options`. Throws if those are unusable.
  NetworkTransport(Poller& poller, HostEngine& host, InterNodeEngine& gpus, net::Options options);
  ~NetworkTransport() override;

  std::unique_ptr<InterNodeGroup> Open(Options options) override;
  // Takes a data connection from a peer port. It waits until its group is open here.
  void Accept(UniqueFd socket);

  // Polls the connections, and returns whether anything happened.
  bool Advance(Time now) {
    return (!groups_.empty() || !accepted_.empty()) && Advance(now, kPollingTime);
  }
  // Does the same, but if it returns false the caller may sleep on the poller until NextDeadline().
  bool PrepareToSleep(Time now) { return Advance(now, {}); }
  Time NextDeadline() const;

 private:
  class PolledGroup;
  // A connection whose other end has not yet proved that it holds a secret.
  struct Accepted {
    std::unique_ptr<net::DataHandshake> handshake;
    std::optional<Poller::Watch> watch;
    Time deadline;
  };

  static constexpr Milliseconds kPollingTime{1};

  bool Advance(Time now, Milliseconds polling_time);
  void AdvanceHandshake(std::list<Accepted>::iterator accepted);
  // Returns null if this group's bulk data cannot use UCX.
  std::unique_ptr<net::UcxEndpoints> OpenUcx(int here);

  Poller& poller_;
  HostEngine& host_;
  InterNodeEngine& gpus_;
  const net::Options options_;
  std::optional<auth::TlsContext> tls_;
  bool wants_ucx_;
  std::unique_ptr<net::Ucx> ucx_;

  // The sockets have a poller of their own, which the main one watches.
  Poller sockets_{64};
  const Poller::Watch sockets_watch_;
  bool used_ = false;
  Time last_use_;
  std::map<std::string, PolledGroup*> groups_;  // By id.
  std::deque<std::string> closed_groups_;       // The latest, whose connections are refused.
  std::list<Accepted> accepted_;                // The oldest is first.
};

}  // namespace gradbus::engine
