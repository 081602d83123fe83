#include "client/ticket.h"

#include <sys/random.h>

#include <array>
#include <cctype>
#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/job_secret.h"
#include "client/job_key.h"
#include "client/launcher_env.h"

namespace gradbus::client {
namespace {

constexpr size_t kSecretDigits = 32;
// A ticket's first characters identify the daemon's node and network namespace.
constexpr size_t kNodePrefix = 12;

constexpr std::string_view kPlain = "gb1";
constexpr std::string_view kKeyed = "gb2";

std::string DaemonPart(uint64_t address) { return fmt::format("-{:016x}-", address); }

}  // namespace

std::string CreateSecret() {
  std::array<uint64_t, 2> secret{};
  if (getrandom(secret.data(), sizeof(secret), 0) < 0) ThrowSystemError(errno, "make a secret");
  return fmt::format("{:016x}{:016x}", secret[0], secret[1]);
}

std::string CreateTicket(Connection& connection) {
  const std::string secret = CreateSecret();
  const NetAddress first_node = FirstNodeAddress();
  using enum RendezvousAddress::NodeSpan;
  const auto span = FindNodeSpan(1);
  const bool stays = span == kOneNode || (span == kUnknown && first_node.loopback());
  const std::string key = stays ? "" : FindJobKey();
  std::string ticket = fmt::format("{}{}{}", key.empty() ? kPlain : kKeyed,
                                   DaemonPart(connection.daemon().address), secret);
  shm::RegisterTicket request;
  request.secret = shm::Secret::Of(key.empty() ? secret : WithKey(secret, key));
  request.known_peer = decltype(request.known_peer)::Of(first_node.host);
  const std::string address =
      connection.Call(request, connection.timeout()).As<shm::TicketRegistered>().address.str();
  return address.empty() ? ticket : fmt::format("{}@{}", ticket, address);
}

bool IsTicketOf(std::string_view text, uint64_t daemon_address) {
  return strcasestr(std::string(text).c_str(), DaemonPart(daemon_address).c_str()) != nullptr;
}

Ticket ReadTicket(std::string_view text, uint64_t daemon_address,
                  RendezvousAddress::NodeSpan node_span) {
  // Tickets travel through files and shells, which add line ends.
  std::string clean;
  for (const unsigned char c : text) {
    if (std::isspace(c) == 0) clean += static_cast<char>(std::tolower(c));
  }
  const bool keyed = clean.starts_with(kKeyed);
  const std::string prefix = std::string(keyed ? kKeyed : kPlain) + DaemonPart(daemon_address);
  const size_t end = prefix.size() + kSecretDigits;
  const auto address =
      clean.find('@') == end ? NetAddress::Parse(clean.substr(end + 1)) : std::nullopt;
  // The messages leave the text out, since most of it may be the secret.
  if (!clean.starts_with(prefix.substr(0, kPlain.size() + 1)) ||
      (clean.size() != end && !address) ||
      clean.find_first_not_of("0123456789abcdef", prefix.size()) < end) {
    Throw(ErrorCode::kInvalidArgument,
          "the ticket ({} bytes) is not one that gradbus made; create one on one rank and pass all "
          "of it to the others",
          text.size());
  }
  Ticket ticket = {clean.substr(prefix.size(), kSecretDigits), {}};
  if (keyed) {
    const std::string key = FindJobKey();
    if (key.empty()) {
      Throw(ErrorCode::kInvalidArgument,
            "the ticket's maker has a job key, but this process has none; {}", kJobKeyFix);
    }
    ticket.secret = WithKey(ticket.secret, key);
  }
  ticket.rendezvous.node_span = node_span;
  const bool ours = clean.starts_with(prefix);
  if (!address) {
    if (ours) return ticket;
    Throw(ErrorCode::kUnsupported,
          "the ticket was made at another daemon, which meets no others; start that one with a "
          "network and without --single-node, or run all ranks with the same GRADBUS_SOCKET and "
          "TMPDIR");
  }
  const bool same_node = clean.starts_with(prefix.substr(0, kNodePrefix));
  if (address->loopback() && !same_node) {
    Throw(ErrorCode::kInvalidArgument,
          "the ticket was made on another node, at the loopback address {}, which this one cannot "
          "reach; there, set MASTER_ADDR to that node's address, or GRADBUS_INTERFACE to a real "
          "interface",
          address->host);
  }
  // Any node may have made the ticket, so a key that only some have must never go unnoticed.
  const bool travelled = !same_node || node_span == RendezvousAddress::NodeSpan::kSeveralNodes;
  if (!keyed && travelled && !FindJobKey().empty()) {
    Throw(ErrorCode::kInvalidArgument,
          "this process has a job key, but the ticket's maker has none; {}", kJobKeyFix);
  }
  ticket.rendezvous.kind =
      ours ? RendezvousAddress::Kind::kHere : RendezvousAddress::Kind::kElsewhere;
  ticket.rendezvous.address = *address;
  // The ranks of a job on one node may still use several daemons, which meet on loopback.
  if (node_span == RendezvousAddress::NodeSpan::kOneNode && same_node && !address->loopback())
    ticket.rendezvous.address.host = "127.0.0.1";
  return ticket;
}

}  // namespace gradbus::client
