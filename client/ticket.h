// A ticket is "gb1-", the address of the daemon it was made at, "-" and a 128-bit secret, in hex.
// No daemon stores tickets, so one stays good when its daemon restarts.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace gradbus::client {

std::string CreateTicket(uint64_t daemon_address);

// Throws if `ticket` is no ticket, or one for another daemon.
std::string SecretOfTicket(std::string_view ticket, uint64_t daemon_address);

}  // namespace gradbus::client
