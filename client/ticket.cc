#include "client/ticket.h"

#include <sys/random.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>

#include "base/error.h"

namespace gradbus::client {
namespace {

constexpr size_t kSecretDigits = 32;

std::string Prefix(uint64_t daemon_address) { return fmt::format("gb1-{:016x}-", daemon_address); }

}  // namespace

std::string CreateTicket(uint64_t daemon_address) {
  std::array<uint64_t, 2> secret{};
  if (getrandom(secret.data(), sizeof(secret), 0) < 0) ThrowSystemError(errno, "make a secret");
  return fmt::format("{}{:016x}{:016x}", Prefix(daemon_address), secret[0], secret[1]);
}

std::string SecretOfTicket(std::string_view ticket, uint64_t daemon_address) {
  // Tickets travel through files and shells, which add line ends.
  std::string text;
  for (const unsigned char c : ticket) {
    if (std::isspace(c) == 0) text += static_cast<char>(std::tolower(c));
  }
  const std::string prefix = Prefix(daemon_address);
  // The messages leave the text out, since most of it may be the secret.
  if (!text.starts_with("gb1-") || text.size() != prefix.size() + kSecretDigits ||
      text.find_first_not_of("0123456789abcdef", prefix.size()) != std::string::npos) {
    Throw(ErrorCode::kInvalidArgument,
          "the ticket ({} bytes) is not one that gradbus made; create one on one rank and pass all "
          "of it to the others",
          ticket.size());
  }
  if (!text.starts_with(prefix)) {
    Throw(ErrorCode::kUnsupported,
          "the ticket was made at another daemon, and a group cannot span daemons; run all ranks "
          "on one node, with the same GRADBUS_SOCKET and TMPDIR");
  }
  return text.substr(prefix.size());
}

}  // namespace gradbus::client
