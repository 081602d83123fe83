// A ticket is "gb1-", the identity of the daemon it was made at, "-" and a 128-bit secret, in hex,
// and then "@" and the address at which other daemons find that one, if they can. No daemon stores
// tickets, so one stays good when its daemon restarts.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/join_request.h"
#include "client/connection.h"

namespace gradbus::client {

std::string CreateSecret();
std::string CreateTicket(Connection& connection);

struct Ticket {
  std::string secret;
  RendezvousAddress rendezvous;
};

// Throws if `text` is no ticket, or one that this daemon could not follow.
Ticket ReadTicket(std::string_view text, uint64_t daemon_address);

}  // namespace gradbus::client
