// Converts between the peer protocol's messages and the daemon's own types. Every Read() checks its
// message, and throws if the peer sent nonsense.
#pragma once

#include <absl/base/config.h>

#include <string>
#include <string_view>
#include <vector>

#include "daemon/cluster/peer_stream.h"
#include "daemon/queue/group_member.h"
#include "daemon/queue/remote_link.h"

// With this macro, Protobuf's headers add a member to every message, which the prebuilt library and
// the generated code do not have.
#undef ABSL_HAVE_THREAD_SANITIZER
#include "proto/peer.pb.h"

namespace gradbus::cluster {

// Throws unless `condition` holds, as it does for every message from a gradbusd.
void Expect(bool condition);

// Returns a number that is not 0, and that no other daemon will draw.
uint64_t RandomNumber();

// Returns text such as `"b" (10.0.0.2)`.
std::string DescribeNode(std::string_view name, const NetAddress& address);

peer::Version OwnVersion();
// Throws kUnsupported unless the daemon of the node called `name` speaks this one's protocol.
void CheckVersion(const peer::Version& version, std::string_view name, std::string_view own_name);

Milliseconds ReadTimeout(uint64_t milliseconds);

peer::PeerMessage RefusalMessage(uint64_t member, const Error& error);
Error Read(const peer::Failure& failure);

void Write(const Lineage& lineage, peer::Lineage& message);
Lineage Read(const peer::Lineage& lineage);

using AddressTexts = google::protobuf::RepeatedPtrField<std::string>;
// Writes the first kMaxStandbys.
void Write(const std::vector<NetAddress>& standbys, AddressTexts& texts);
std::vector<NetAddress> Read(const AddressTexts& standbys);

peer::PeerMessage JoinMessage(uint64_t member, uint64_t earlier_member, const JoinRequest& request);
// Leaves out the secret, the user and the node, which the server knows from the stream.
JoinRequest Read(const peer::Join& join);

peer::PeerMessage LeaveMessage(uint64_t member, const Departure& departure);
Departure Read(const peer::Leave& leave);

peer::PeerMessage GroupFailedMessage(uint64_t group, const queue::GroupFailure& failure);
queue::GroupFailure Read(const peer::GroupFailed& failed);

// `daemon` is this one's number.
plan::Topology Read(const peer::GroupFormed& formed, uint64_t daemon);

using RankBounds = google::protobuf::RepeatedField<uint32_t>;
void Write(const RankRanges& ranges, RankBounds& bounds);
RankRanges Read(const RankBounds& bounds);

// Reads a session's message.
peer::PeerMessage Parse(const std::string& bytes);

}  // namespace gradbus::cluster
