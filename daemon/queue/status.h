// A copy of the queue's state, from which the status, the diagnosis and the metrics are made.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/gpu.h"
#include "base/operation.h"
#include "base/ranks.h"
#include "base/types.h"
#include "daemon/engine/gpu_activity.h"
#include "daemon/queue/group_member.h"
#include "daemon/queue/statistics.h"
#include "plan/request.h"
#include "plan/topology.h"

namespace gradbus::queue {

struct Counts {
  uint64_t operations = 0;  // Only those that succeeded.
  uint64_t bytes = 0;       // Their full tensors in the input type, counted once for each group.

  Counts& operator+=(const Counts& other) {
    operations += other.operations;
    bytes += other.bytes;
    return *this;
  }
};

enum class GroupState : uint8_t {
  kForming,  // It waits for ranks to join.
  kReady,    // It runs operations.
  kClosing,  // It has ended because a rank left between operations.
  kFailed,   // It has ended for any other reason.
};

struct RankStatus {
  static RankStatus OnOtherNode(const plan::Topology& topology, int rank) {
    RankStatus status;
    status.rank = rank;
    status.pid = topology.pids[rank];
    status.remote = true;
    status.node = topology.names[topology.node_of[rank]];
    return status;
  }

  int rank = 0;
  int pid = 0;
  uint32_t uid = 0;
  uint64_t client = 0;
  bool waiting = false;  // It has arrived at an operation that has not finished.
  uint64_t staged_bytes = 0;
  int gpu = kHost;  // The last one that it used.
  std::optional<Departure> departure;
  bool remote = false;         // It is on another node, and only its pid is known here.
  std::string node;            // Empty if the group is this node's alone.
  uint64_t queued = 0;         // Operations that it has submitted, and that have not finished.
  Clock::duration lateness{};  // How long after the first rank it arrived, in all operations.
  uint64_t nonfinite_gradients = 0;
  std::string location;  // See GroupMember::Location(). Only a status with history has it.
};

// What happened to one operation, and when. kNever stands for what has not happened.
//
// A rank arrives when its operation is at the head of its queue and, on a GPU, its stream has come
// to it. So a rank's lateness is the time for which it could have held the others up.
struct OpRecord {
  struct Message {
    int sender = 0;
    int receiver = 0;
    int32_t tag = 0;
  };

  Time last_arrival() const { return std::ranges::max(arrivals, {}, &Arrival::time).time; }

  uint64_t number = 0;  // In its generation, from 1.
  OpKind kind = OpKind::kBarrier;
  uint64_t bytes = 0;
  Time opened = kNever;  // The first rank submitted it.
  // Those of this node's ranks in order, and then those of other nodes. Of a large group's, only
  // evenly spaced ones are known, with the first and the last among them.
  std::vector<Arrival> arrivals;
  Clock::duration engine{};  // The time for which the executor had steps to work on.
  Time finished = kNever;
  std::vector<int> nonfinite_ranks;  // All of this node's, and the group's lowest.
  bool nonfinite_gradient = false;   // Whether those ranks' non-finite values were to be added up.
  GpuActivity gpu;
  // Set for a message. Those are numbered apart, and their arrivals are those of their two sides.
  std::optional<Message> message;
};

// What a group waits for, or did when it failed.
struct Stall {
  enum class Stage : uint8_t { kJoining, kArriving, kHandingOver, kRunning };

  Stage stage = Stage::kJoining;
  uint64_t operation = 0;  // 0 while joining.
  OpKind kind = OpKind::kBarrier;
  Time since;
  RankSet awaited;
};

// A send or a receive that a rank on this node waits for.
struct AwaitedMessage {
  int rank = 0;
  Envelope envelope;
  Time since;
};

struct NonFinite {
  uint64_t operation = 0;
  std::vector<int> ranks;
  Time when;
};

struct GroupStatus {
  // Returns what is known of a rank, or nothing if it has never joined.
  std::optional<RankStatus> Find(int rank) const {
    const auto listed = std::ranges::lower_bound(ranks, rank, {}, &RankStatus::rank);
    if (listed != ranks.end() && listed->rank == rank) return *listed;
    if (!topology || rank >= world_size) return std::nullopt;
    return RankStatus::OnOtherNode(*topology, rank);
  }

  std::string name;
  uint32_t generation = 0;
  int world_size = 0;
  GroupState state = GroupState::kForming;
  std::string error;
  RankSet culprits;
  Time failed_at = kNever;
  Counts counts;
  Counts messages;  // They are not among `counts`.
  uint64_t open_messages = 0;
  uint8_t gpu_paths = 0;                         // Those of all its operations, as in GpuActivity.
  std::vector<AwaitedMessage> awaited_messages;  // Those that have waited longest.
  // Those that are present, or were, in order. A large group lists few of other nodes.
  std::vector<RankStatus> ranks;
  int unlisted_ranks = 0;                          // Those that are present all the same.
  std::shared_ptr<const plan::Topology> topology;  // Null unless it has formed across nodes.
  std::optional<Stall> stall;
  std::optional<NonFinite> first_nonfinite;
  std::vector<OpRecord> history;  // Oldest first. The last may be unfinished.
};

struct JobStatus {
  uint64_t id = 0;
  uint32_t user = 0;
  std::string name;
  uint32_t weight = 0;
  Counts counts;  // Groups that have closed count too.
  std::vector<GroupStatus> groups;
};

struct QueueStatus {
  Counts counts;  // Since the daemon started.
  std::vector<JobStatus> jobs;
  // The latest groups that have closed after a failure or a non-finite gradient, oldest first, each
  // with its job.
  std::vector<JobStatus> ended;
  Statistics statistics;
};

// Whether `wanted` is the job's name or number, or is empty.
inline bool Selects(std::string_view wanted, uint64_t id, std::string_view name) {
  return wanted.empty() || wanted == name || wanted == std::to_string(id);
}

// Says whether a status includes each group's history, which is most of its size.
enum class Detail : uint8_t { kSummary, kHistory };

}  // namespace gradbus::queue
