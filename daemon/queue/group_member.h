// How ranks enter and leave groups. Sessions and the cluster call these interfaces on the event
// loop, and nothing in them blocks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/error.h"
#include "base/join_request.h"
#include "base/unique_fd.h"

namespace gradbus {

class RankEndpoint;

// The memfd of a forming group's exchange. The session of the first rank to join creates it.
struct ExchangeFile {
  UniqueFd file;
  std::shared_ptr<void> charge;  // It counts against that rank's quota.
};

// One rank in one generation of a group. It may be on another node.
class GroupMember {
 public:
  virtual ~GroupMember() = default;

  // Tells the rank that its group has formed.
  virtual void Admit(const RankAssignment& assignment, const Lineage& lineage) = 0;
  // Tells the rank that this later generation has formed without it. It may then never rejoin, even
  // at a daemon that knows nothing of that.
  virtual void Evict(uint32_t generation) = 0;
  // Tells the rank its job's standbys, which it brings along if it has to rejoin a new daemon.
  virtual void SetStandbys(std::span<const NetAddress> /*standbys*/) {}
  // Returns where the rank says that its program is, if it does. The text is unchecked.
  virtual std::string Location() const { return {}; }
  // Ends every present and future wait of the rank. The daemon touches its buffers no more.
  virtual void Fail(const Error& error) = 0;
  // Does the same as Fail(), when the only cause is that another rank has left in good order.
  // Its messages go on, until Fail() is called as well.
  virtual void Close(const Error& error) { Fail(error); }

  // Returns for how long the rank's process has been stopped, since the last call, in the wait that
  // began at `since`.
  virtual Clock::duration TakeStoppedTime(Time /*since*/, Time /*now*/) { return {}; }

  // Returns the source of the rank's operations, or null if the rank is on another node.
  virtual RankEndpoint* endpoint() { return nullptr; }
};

// Says why a rank is no longer in its group.
struct Departure {
  enum class Kind : uint8_t {
    kLeft,    // It left by its own call.
    kLost,    // Its session has ended.
    kGaveUp,  // It took the daemon for frozen, and may come back.
  };

  Kind kind = Kind::kLost;
  std::string_view cause;  // A static string that continues "rank 2 (pid 7) ...".
};

inline constexpr Departure kLeftGroup = {Departure::Kind::kLeft, "left the group"};
inline constexpr Departure kVanished = {Departure::Kind::kLost,
                                        "died, or exited without leaving the group"};
inline constexpr Departure kLostWithNode = {Departure::Kind::kLost, "was lost with its node"};
inline constexpr Departure kGaveUp = {Departure::Kind::kGaveUp,
                                      "gave up on gradbusd, which had stopped answering; rejoin"};

// A join whose group has not formed.
struct PendingJoin {
  // Returns the request for another try at `now`. A rejoin has only the rest of its time.
  JoinRequest Resumed(Time now) const {
    JoinRequest resumed = request;
    if (resumed.rejoin) {
      resumed.rejoin->timeout -=
          std::min(resumed.rejoin->timeout, std::chrono::floor<Milliseconds>(now - since));
    }
    return resumed;
  }

  JoinRequest request;
  GroupMember* member = nullptr;
  Time since;
};

// A rank's request to fail its group.
struct AbortRequest {
  // Returns the code of the group's error. A rank may choose only that of a loss.
  ErrorCode GroupCode() const { return IsLoss(code) ? code : ErrorCode::kAborted; }
  // Returns the text that continues "rank 2 (pid 7) ...".
  std::string Describe() const {
    return IsLoss(code) ? fmt::format("passes on a loss in another group: {:?}", reason)
                        : fmt::format("aborted the group: {:?}", reason);
  }

  std::string reason;
  ErrorCode code = ErrorCode::kAborted;
};

// Keeps track of which ranks are in which groups.
class GroupRegistry {
 public:
  virtual ~GroupRegistry() = default;

  // Adds a rank to its group, and borrows `member` until Remove(). Throws if the rank does not fit.
  // A rank that rejoins passes its member of the earlier generation, if it still has one.
  virtual void Add(const JoinRequest& join, GroupMember& member, GroupMember* earlier,
                   Time now) = 0;
  // Fails the group if it is running. Afterwards nothing touches the member or its memory.
  virtual void Remove(GroupMember& member, const Departure& departure, Time now) = 0;
  virtual void Abort(GroupMember& member, const AbortRequest& request, Time now) = 0;
  // Has the member's group polled again, because the rank has rung its doorbell.
  virtual void Wake(GroupMember& member, Time now) = 0;
};

// Keeps track of the jobs of this daemon's clients, also while they are in no group.
class JobRegistry {
 public:
  virtual ~JobRegistry() = default;

  // Lets in other nodes that know `secret` until ReleaseTicket(). Returns the address that they
  // connect to, which is empty if they cannot. `known_peer` is some node of the job, or empty.
  virtual NetAddress RegisterTicket(const std::string& secret, uint32_t user,
                                    const NetAddress& known_peer) = 0;
  virtual void ReleaseTicket(const std::string& secret) = 0;
  // Fails the job's new groups of `world_size` ranks, now and later, since that rank will not join.
  virtual void OnRankExited(const std::string& secret, int rank, int world_size, Time now) = 0;

  // These count the sessions that have joined a job and may join it again. While there are any, the
  // job counts as running. The first throws if that would start a job while the daemon drains.
  virtual void AttachSession(const std::string& secret) = 0;
  virtual void DetachSession(const std::string& secret) = 0;
};

}  // namespace gradbus
