#include "daemon/cluster/network_interface.h"

#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <vector>

#include "base/unique_fd.h"

namespace gradbus::cluster {
namespace {

// Returns the interfaces that are up, once for each address. IPv4 comes first.
std::vector<NetworkInterface> Interfaces() {
  std::vector<NetworkInterface> found;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) ThrowSystemError(errno, "list the network interfaces");
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    const auto address = NetAddress::Of(*entry->ifa_addr);
    if (address && !address->host.starts_with("fe80:"))
      found.push_back({entry->ifa_name, *address});
  }
  freeifaddrs(list);
  std::ranges::stable_partition(found,
                                [](const NetworkInterface& each) { return !each.address.ipv6(); });
  return found;
}

std::optional<NetworkInterface> InterfaceAt(const NetAddress& address) {
  for (const NetworkInterface& each : Interfaces()) {
    if (each.address.host == address.host) return each;
  }
  return std::nullopt;
}

}  // namespace

NetworkInterface ChooseInterface(const std::string& choice) {
  std::vector<std::string> offers;
  for (const NetworkInterface& each : Interfaces()) {
    if (each.name == choice) return each;
    offers.push_back(fmt::format("{} ({})", each.name, each.address.host));
  }
  const auto address = NetAddress::Resolve(choice);
  std::string fault = "is no interface that is up, and no host name";
  if (address && address->loopback() && !NetAddress::MeansLoopback(choice)) {
    fault = fmt::format("resolves to {}, a loopback address, which other nodes cannot reach",
                        address->host);
  } else if (address) {
    if (const auto found = InterfaceAt(*address)) return *found;
    fault = fmt::format("is {}, which is not an address of this node", address->host);
  }
  Throw(ErrorCode::kInvalidArgument,
        "the interface {:?} {}; set --interface or GRADBUS_INTERFACE to one of: {}", choice, fault,
        fmt::join(offers, ", "));
}

std::optional<NetworkInterface> InterfaceToward(const NetAddress& peer) {
  // Connecting a datagram socket only looks up the route.
  sockaddr_storage storage = NetAddress{peer.host, 1}.ToSocket();
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  const UniqueFd probe(socket(storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), address, size) != 0 || getsockname(probe.get(), address, &size) != 0) {
    return std::nullopt;
  }
  return InterfaceAt(NetAddress::Of(*address).value_or(NetAddress()));
}

NetworkInterface DefaultInterface() {
  // This address is reserved for documentation, so only a default route leads there.
  if (const auto routed = InterfaceToward({"203.0.113.1"})) return *routed;
  for (const NetworkInterface& each : Interfaces()) {
    if (!each.address.loopback()) return each;
  }
  return {"lo", {"127.0.0.1"}};
}

}  // namespace gradbus::cluster
