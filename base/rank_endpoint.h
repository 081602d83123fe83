// The seam between the daemon's sessions and its queue, neither of which knows the other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/gpu.h"
#include "base/join_request.h"
#include "base/operation.h"

namespace gradbus {

// Where one rank's part of a tensor lies in the daemon's address space. Null means staged.
struct TensorMemory {
  std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::byte* accumulator = nullptr;
};

// One rank's side of one operation. Everything in it has been checked.
struct Request {
  OpSpec spec;
  Milliseconds timeout{};  // Zero for the group's.
  std::vector<TensorShape> shapes;
  std::vector<TensorMemory> memory;
  std::byte* staging = nullptr;  // Null if nothing is staged.
  uint64_t staged_bytes = 0;
  int gpu = kHost;  // Where all of `memory` lies.
};

// One rank's membership of one group. Only the daemon's event loop calls it; nothing blocks.
class RankEndpoint {
 public:
  virtual ~RankEndpoint() = default;

  // Signals the first fence, which stands for the join.
  virtual void Admit(const RankAssignment& assignment) = 0;

  // The rank's next operation, or null if it has submitted none. The request and the memory it
  // names stay valid until Complete() or Fail(). Throws if the rank submitted something invalid.
  virtual const Request* Next() = 0;

  // Says that every other rank has submitted the operation that this one has yet to.
  virtual void ExpectLast() = 0;

  // Whether the rank's stream has come to the current operation, which is on a GPU.
  virtual bool StreamArrived() const = 0;

  // Call this before the current operation writes anything. If it returns false, the rank has
  // given up on the daemon and takes its buffers to be untouched.
  virtual bool Begin() = 0;

  // How many steps of the current operation the rank has staged. Not to be trusted.
  virtual uint64_t StagedSteps() const = 0;
  // Hands back the staging slots of the current operation's first `steps` steps.
  virtual void FinishSteps(uint64_t steps) = 0;

  // Signals the next fence.
  virtual void Complete(const OpStats& stats) = 0;
  // Ends every present and future wait. The daemon touches the rank's buffers no more.
  virtual void Fail(const Error& error) = 0;
  // The same, where the cause is only that a rank has left in good order.
  virtual void Close(const Error& error) { Fail(error); }

  // While this is set, nobody polls the port, so the rank rings for whatever it submits or stages.
  virtual void SetAsleep(bool asleep) = 0;
  // Where the rank says that it last submitted. It may be any number.
  virtual int cpu() const = 0;
  // How many unfinished operations the rank says that it has.
  virtual uint64_t Backlog() const { return 0; }
};

// Why a rank is in its group no more.
struct Departure {
  enum class Kind : uint8_t {
    kLeft,    // By its own call.
    kLost,    // Its session has ended.
    kGaveUp,  // It took the daemon for frozen, and may come back.
  };

  Kind kind = Kind::kLost;
  std::string_view cause;  // Continues "rank 2 (pid 7) ...". It lasts as long as the process.
};

inline constexpr Departure kLeftGroup = {Departure::Kind::kLeft, "left the group"};
inline constexpr Departure kVanished = {Departure::Kind::kLost,
                                        "died, or exited without leaving the group"};
inline constexpr Departure kGaveUp = {Departure::Kind::kGaveUp,
                                      "gave up on gradbusd, which had stopped answering; rejoin"};

// The queue, as sessions see it.
class Roster {
 public:
  virtual ~Roster() = default;

  // Seats the rank, and borrows `port` until Remove(). Throws if the rank does not fit its group.
  // A rank that comes back passes its assignment in the earlier generation, if it still has one
  // here.
  virtual void Add(const JoinRequest& membership, RankEndpoint& port, RankEndpoint* earlier,
                   Time now) = 0;
  // Fails the group if it is running. Afterwards nothing touches the port or its memory.
  virtual void Remove(RankEndpoint& port, const Departure& departure, Time now) = 0;
  virtual void Abort(RankEndpoint& port, std::string_view reason, Time now) = 0;
  // The rank has rung while its port was asleep.
  virtual void Wake(RankEndpoint& port, Time now) = 0;
};

// The cluster, as sessions see it when they make tickets.
class TicketRegistry {
 public:
  struct Registration {
    NetAddress address;           // Empty if this daemon meets no others.
    std::shared_ptr<void> lease;  // While it lives, peers that know the secret are let in.
  };

  virtual ~TicketRegistry() = default;

  // `known_peer` is the address of some node of the job, or empty.
  virtual Registration RegisterTicket(const std::string& secret, uint32_t user,
                                      const NetAddress& known_peer) = 0;
};

}  // namespace gradbus
