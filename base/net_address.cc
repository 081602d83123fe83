#include "base/net_address.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <netdb.h>
#include <strings.h>

#include <array>
#include <charconv>
#include <tuple>

namespace gradbus {
namespace {

// Returns whether the host is an address.
bool Fill(const NetAddress& address, sockaddr_storage& storage) {
  if (address.ipv6()) {
    auto& v6 = reinterpret_cast<sockaddr_in6&>(storage);
    v6.sin6_family = AF_INET6;
    v6.sin6_port = htons(address.port);
    return inet_pton(AF_INET6, address.host.c_str(), &v6.sin6_addr) == 1;
  }
  auto& v4 = reinterpret_cast<sockaddr_in&>(storage);
  v4.sin_family = AF_INET;
  v4.sin_port = htons(address.port);
  return inet_pton(AF_INET, address.host.c_str(), &v4.sin_addr) == 1;
}

}  // namespace

std::optional<NetAddress> NetAddress::Of(const std::string& host, uint16_t port) {
  sockaddr_storage storage{};
  if (!Fill({host, port}, storage)) return std::nullopt;
  return Of(reinterpret_cast<const sockaddr&>(storage));
}

std::optional<NetAddress> NetAddress::Of(const sockaddr& address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (address.sa_family == AF_INET) {
    const auto& v4 = reinterpret_cast<const sockaddr_in&>(address);
    return {{inet_ntop(AF_INET, &v4.sin_addr, text.data(), text.size()), ntohs(v4.sin_port)}};
  }
  if (address.sa_family != AF_INET6) return std::nullopt;
  const auto& v6 = reinterpret_cast<const sockaddr_in6&>(address);
  return {{inet_ntop(AF_INET6, &v6.sin6_addr, text.data(), text.size()), ntohs(v6.sin6_port)}};
}

std::optional<NetAddress> NetAddress::Resolve(const std::string& host) {
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, nullptr, &found) != 0) return std::nullopt;
  // Every node must choose the same one.
  const auto key = [](const NetAddress& each) {
    return std::tuple(each.loopback(), each.ipv6(), each.host);
  };
  std::optional<NetAddress> best;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    const auto address = Of(*entry->ai_addr);
    if (address && (!best || key(*address) < key(*best))) best = address;
  }
  freeaddrinfo(found);
  return best;
}

bool NetAddress::MeansLoopback(const std::string& host) {
  return strcasecmp(host.c_str(), "localhost") == 0 || Of(host).value_or(NetAddress()).loopback();
}

std::optional<NetAddress> NetAddress::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  uint16_t port = 0;
  const auto [end, error] = std::from_chars(text.begin() + colon + 1, text.end(), port);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  text = text.substr(0, colon);
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  return Of(std::string(text), port);
}

sockaddr_storage NetAddress::ToSocket() const {
  sockaddr_storage storage{};
  Fill(*this, storage);
  return storage;
}

std::string format_as(const NetAddress& address) {
  return fmt::format("{}:{}", address.ipv6() ? "[" + address.host + "]" : address.host,
                     address.port);
}

}  // namespace gradbus
