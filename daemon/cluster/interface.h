// This node's network interfaces. Nothing here sends a packet.
#pragma once

#include <optional>
#include <string>

#include "base/net_address.h"

namespace gradbus::cluster {

struct Interface {
  std::string name;
  NetAddress address;
};

// `choice` is an interface's name, one of its addresses, or a host name for one. Throws, saying
// what there is to choose from, if other nodes could not use it. It may wait for a name server.
Interface ChooseInterface(const std::string& choice);

// The one by which this node reaches `peer`.
std::optional<Interface> InterfaceToward(const NetAddress& peer);

// That of the default route, or else the first that is up, or else loopback.
Interface DefaultInterface();

}  // namespace gradbus::cluster
