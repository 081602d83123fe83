#pragma once

#include <sys/socket.h>

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace gradbus {

// An IPv4 or IPv6 address, and a port or 0.
struct NetAddress {
  // Returns nothing unless `host` is a numeric address.
  static std::optional<NetAddress> Of(const std::string& host, uint16_t port = 0);
  static std::optional<NetAddress> Of(const sockaddr& address);
  // Takes a host name too, and may then wait for a name server.
  static std::optional<NetAddress> Resolve(const std::string& host);
  // Whether whoever wrote `host` wanted loopback. Many systems give their own name that address.
  static bool MeansLoopback(const std::string& host);
  // Reads what format_as() writes.
  static std::optional<NetAddress> Parse(std::string_view text);

  bool empty() const { return host.empty(); }
  bool ipv6() const { return host.find(':') != std::string::npos; }
  bool loopback() const { return host.starts_with("127.") || host == "::1"; }
  sockaddr_storage ToSocket() const;
  auto operator<=>(const NetAddress&) const = default;

  std::string host;
  uint16_t port = 0;
};

// "10.0.0.1:7000" or "[fd00::1]:7000".
std::string format_as(const NetAddress& address);

}  // namespace gradbus
