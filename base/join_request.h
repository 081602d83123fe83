#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/lineage.h"
#include "base/net_address.h"

namespace gradbus {

// What a rank of a group's earlier generation says when it comes back.
struct RejoinInfo {
  uint32_t generation = 0;  // The generation that it was in.
  bool shrink = false;      // The group goes on without its lost ranks.
  RankRanges lost;          // As far as this rank knows.
  Milliseconds timeout{};   // How long to wait for the others.
  Lineage lineage{};        // Of the generation that it was in.
  int rank = 0;             // In that generation.
};

// Says where a job's rendezvous server is.
struct RendezvousAddress {
  // The library sends these values over the socket.
  enum class Kind : uint8_t {
    kNone,       // The job cannot leave this daemon.
    kHere,       // This daemon made the ticket.
    kElsewhere,  // Another daemon made it.
    kAtAddress,  // There is no ticket, and the server is whichever daemon can listen there.
  };
  enum class NodeSpan : uint8_t { kUnknown, kOneNode, kSeveralNodes };  // As the launcher says.

  Kind kind = Kind::kNone;
  NodeSpan node_span = NodeSpan::kUnknown;
  NetAddress address{};
  // Where other daemons of the job take the server's place while it is out of reach.
  // NOLINTNEXTLINE(readability-redundant-member-init): initializers may then leave it out.
  std::vector<NetAddress> standbys{};
};

// Says how a rank was started, if no launcher identifies its job.
struct LaunchFingerprint {
  uint64_t program = 0;      // A hash of its command line. It is 0 if there is no fingerprint.
  int32_t launcher_pid = 0;  // The process that started it, or 0 if that is not known.
  int32_t own_pid = 0;       // In the same PID namespace, since a rank may start the others.

  // Whether both ranks may belong to one launch.
  bool Matches(const LaunchFingerprint& other) const {
    return (program == 0 || other.program == 0 || program == other.program) &&
           (launcher_pid == 0 || other.launcher_pid == 0 || launcher_pid == other.launcher_pid ||
            launcher_pid == other.own_pid || own_pid == other.launcher_pid);
  }
};

// A rank's checked request to join a group, together with the identity of its process.
struct JoinRequest {
  // Identifies the job. It comes from the ticket or the launcher, and is never shown.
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
  LaunchFingerprint fingerprint{};
  std::optional<std::string> remote_node = std::nullopt;  // Its node's name, if that is another.
  uint64_t min_epoch = 0;  // For the generation that it joins; see Lineage.
};

// A rank's place in a group that has formed.
struct RankAssignment {
  int32_t rank = 0;
  int32_t world_size = 0;
  uint32_t generation = 0;  // From 1.
};

// Returns the error for a rank that a later generation has replaced or dropped.
inline Error StaleRankError(std::string_view group, int rank, uint32_t generation,
                            uint32_t latest) {
  return {ErrorCode::kRankLost,
          fmt::format("rejoining group {:?}: it has gone on to generation {} without rank {} of "
                      "generation {}; end this process",
                      group, latest, rank, generation),
          RankList::Of(OnlyRank(rank))};
}

// Returns the wall clock's time as an epoch.
inline uint64_t EpochNow() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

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
