// The daemon's two kinds of connection, on a VirtualNetwork.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "daemon/cluster/peer_network.h"
#include "daemon/engine/net/network_group.h"
#include "tests/scale/virtual_network.h"

namespace gradbus::scale {

// What one node has sent.
struct Traffic {
  uint64_t frames = 0;
  uint64_t frame_bytes = 0;  // With their headers.
  uint64_t control_messages = 0;
};

class VirtualEndpoints;

// What the network knows of one node. It outlives the node's daemon.
struct Sockets {
  using Delivery = std::function<void(engine::net::Endpoints::Listener&)>;

  bool listening = false;
  cluster::PeerNetwork::AcceptHandler on_accept;
  int streams = 0;  // Those that are open now.
  // These are by group id. What comes for a group that is not open yet waits.
  std::map<std::string, VirtualEndpoints*> groups;
  std::map<std::string, std::deque<Delivery>> inboxes;
  std::set<std::string> closed_groups;
  Traffic traffic;
};

struct Fabric {
  static NetAddress AddressOf(int node);
  static int NodeAt(const NetAddress& address);

  VirtualNetwork network;
  std::vector<Sockets> sockets;
};

// Borrows `fabric`.
std::unique_ptr<cluster::PeerNetwork> CreatePeerNetwork(Fabric& fabric, int node,
                                                        Milliseconds timeout);

// Opens the daemon's own NetworkGroup on virtual endpoints.
class VirtualTransport final : public engine::Transport {
 public:
  // Borrows all that the arguments refer to.
  VirtualTransport(Fabric& fabric, int node, const engine::net::ExecutorDependencies& dependencies)
      : fabric_(fabric), node_(node), dependencies_(dependencies) {}

  std::unique_ptr<engine::InterNodeGroup> Open(Options options) override;

  // Delivers frames and sends pings. Returns whether there were any.
  bool Advance();
  Time NextDeadline() const;

 private:
  Fabric& fabric_;
  const int node_;
  const engine::net::ExecutorDependencies dependencies_;
};

}  // namespace gradbus::scale
