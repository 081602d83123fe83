// Between the peer service's messages and the daemon's own types. What is read is checked: a Read
// throws if a peer sent nonsense.
#pragma once

#include <string>
#include <string_view>

#include "base/rank_endpoint.h"
#include "daemon/cluster/line.h"
#include "daemon/queue/tie.h"

namespace gradbus::cluster {

// Throws unless `condition`, which any gradbusd would have kept, holds.
void Expect(bool condition);

// `"b" (10.0.0.2)`.
std::string NodeTitle(std::string_view name, const NetAddress& address);

Milliseconds ReadTimeout(uint64_t milliseconds);

peer::Letter RefusalLetter(uint64_t seat, const Error& error);
Error Read(const peer::Failure& failure);

peer::Letter JoinLetter(uint64_t seat, uint64_t earlier_seat, const JoinRequest& join);
// Without the secret, the user and the node.
JoinRequest Read(const peer::Join& join);

peer::Letter LeaveLetter(uint64_t seat, const Departure& departure);
Departure Read(const peer::Leave& leave);

peer::Letter EndedLetter(uint64_t group, const queue::Ending& ending);
queue::Ending Read(const peer::Ended& ended);

plan::Layout Read(const peer::Formed& formed);

}  // namespace gradbus::cluster
