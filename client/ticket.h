// Creates and parses tickets, which identify a job. A ticket is "gb1-", the identity of the daemon
// it was made at, "-" and a 128-bit secret, in hex, and then "@" and that daemon's rendezvous
// address, if it has one. No daemon stores tickets, so one stays valid when its daemon restarts.
//
// A ticket that begins with "gb2-" is valid only together with its maker's job key. A user who has
// a key gets those whenever the launcher may spread the job over nodes.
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

// Parses a ticket. Throws if `text` is none, names a daemon that this one cannot reach, or needs a
// job key that is missing.
Ticket ReadTicket(std::string_view text, uint64_t daemon_address,
                  RendezvousAddress::NodeSpan node_span = RendezvousAddress::NodeSpan::kUnknown);

// Returns whether the daemon with that address has made the ticket.
bool IsTicketOf(std::string_view text, uint64_t daemon_address);

}  // namespace gradbus::client
