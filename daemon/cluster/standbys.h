#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <ranges>
#include <vector>

#include "daemon/cluster/peer_network.h"

namespace gradbus::cluster {

// Any user can write a ticket, so it may not name a privileged port: the daemon may run as root.
inline constexpr uint16_t kLowestPort = 1024;

// The daemons of one job that can take the place of its rendezvous server.
//
// The server that the ticket names goes before all of them, and a lower address before a higher
// one. A standby that serves keeps looking for those that go before it, and hands its joins to one
// that answers. So the daemons that can reach each other end up at one server. It is the queue that
// keeps two servers on either side of a cut link from both shrinking a group.
struct Standbys {
  // Adds addresses at the front. The oldest give way, since a daemon's port ends with its process.
  void Add(const std::vector<NetAddress>& announced) {
    constexpr size_t kMaxKnown = 16;
    for (const NetAddress& address : std::views::reverse(announced)) {
      if (address.port < kLowestPort) continue;
      std::erase(addresses, address);
      addresses.insert(addresses.begin(), address);
    }
    addresses.resize(std::min(addresses.size(), kMaxKnown));
  }

  // Whether this daemon should serve when it has no server. The others then look for it.
  bool eligible() const {
    return server_lost && own && std::ranges::count(addresses, own->address()) != 0;
  }
  bool GoesBeforeOwn(const NetAddress& address) const {
    return !eligible() || address < own->address();
  }

  std::vector<NetAddress> addresses;  // The most recently announced come first.
  std::shared_ptr<PeerListener> own;  // This daemon's peer port for the job.
  bool server_lost = false;  // It holds until the server that the ticket names answers again.
  // Reserves `own` on that host's interface if need be, and returns its address. Throws if it
  // cannot.
  std::function<NetAddress(const std::string& host)> reserve;
  // Passes `addresses` on to the job's ranks on this node.
  std::function<void()> publish;
};

}  // namespace gradbus::cluster
