#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/net_address.h"

namespace gradbus {

// What a rank of a group's earlier generation says when it comes back.
struct RejoinInfo {
  uint32_t generation = 0;  // The one that it was in.
  bool shrink = false;      // The group goes on without its lost ranks.
  RankSet lost;             // As far as this rank knows.
  Milliseconds timeout{};   // For the others to come.
};

// Where the daemons of a job meet: at the one that made its ticket.
struct RendezvousAddress {
  // These cross the socket.
  enum class Kind : uint8_t {
    kNone,       // The job cannot leave this daemon.
    kHere,       // This daemon made the ticket.
    kElsewhere,  // Another did.
    kAtAddress,  // There is no ticket. It is whichever daemon can listen there.
  };
  enum class NodeSpan : uint8_t { kUnknown, kOneNode, kSeveralNodes };  // As the launcher says.

  Kind kind = Kind::kNone;
  NodeSpan node_span = NodeSpan::kUnknown;
  NetAddress address{};
};

// What a rank says when it joins, checked, and who it is.
struct JoinRequest {
  // From the ticket or the launcher. It identifies the job, and is never shown.
  std::string secret;
  std::string job_name;
  std::string group_name;
  int rank = 0;
  int world_size = 0;
  Milliseconds timeout{};
  int pid = 0;  // 0 if the process is outside the daemon's PID namespace.
  uint32_t uid = 0;
  uint64_t client = 0;  // The daemon's number for the session.
  uint32_t weight = kDefaultWeight;
  std::optional<RejoinInfo> rejoin = std::nullopt;
  RendezvousAddress rendezvous{};
  std::optional<std::string> remote_node = std::nullopt;  // Its node's name, if that is another.
};

// Where a rank stands in a group that has formed.
struct RankAssignment {
  int32_t rank = 0;
  int32_t world_size = 0;
  uint32_t generation = 0;  // From 1.
};

inline void CheckRank(int rank, int world_size) {
  if (world_size < 1 || world_size > kMaxWorldSize) {
    Throw(ErrorCode::kInvalidArgument, "the world size is {}, but a group has 1 to {} ranks",
          world_size, kMaxWorldSize);
  }
  if (rank < 0 || rank >= world_size) {
    Throw(ErrorCode::kInvalidArgument, "the rank is {}, but a world size of {} has ranks 0 to {}",
          rank, world_size, world_size - 1);
  }
}

inline void CheckWeight(uint32_t weight) {
  if (weight < 1 || weight > kMaxWeight) {
    Throw(ErrorCode::kInvalidArgument, "the weight is {}; it must be 1 to {}", weight, kMaxWeight);
  }
}

inline void CheckNameLength(std::string_view name, const char* what) {
  if (name.size() > kMaxNameBytes) {
    Throw(ErrorCode::kInvalidArgument, "the {} name has {} bytes; shorten it to {}", what,
          name.size(), kMaxNameBytes);
  }
}

}  // namespace gradbus
