// This node's network interfaces. Nothing here sends a packet.
#pragma once

#include <optional>
#include <string>

#include "base/net_address.h"

namespace gradbus::cluster {

struct NetworkInterface {
  std::string name;
  NetAddress address;
};

// Returns the interface that `choice` names. That is its name, one of its addresses, or a host name
// for one. Throws, saying what there is to choose from, if other nodes could not use it. It may
// wait for a name server.
NetworkInterface ChooseInterface(const std::string& choice);

// Returns the interface by which this node reaches `peer`.
std::optional<NetworkInterface> InterfaceToward(const NetAddress& peer);

// Returns the interface of the default route, or else the first that is up, or else loopback.
NetworkInterface DefaultInterface();

}  // namespace gradbus::cluster
