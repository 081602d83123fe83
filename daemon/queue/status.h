// A copy of the queue's state, for people to look at.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/gpu.h"

namespace gradbus::queue {

struct Counts {
  uint64_t operations = 0;  // That succeeded.
  uint64_t bytes = 0;       // Of their full tensors in the input type, counted once a group.

  Counts& operator+=(const Counts& other) {
    operations += other.operations;
    bytes += other.bytes;
    return *this;
  }
};

enum class GroupState : uint8_t { kForming, kReady, kClosing, kFailed };

struct RankStatus {
  int rank = 0;
  int pid = 0;
  uint32_t uid = 0;
  bool waiting = false;  // It has arrived at an operation that has not finished.
  uint64_t staged_bytes = 0;
  int gpu = kHost;  // The last one that it used.
};

struct GroupStatus {
  std::string name;
  int world_size = 0;
  GroupState state = GroupState::kForming;
  std::string error;
  Counts counts;
  std::vector<RankStatus> ranks;  // Those present.
};

struct JobStatus {
  uint64_t id = 0;
  std::string name;
  Counts counts;  // Groups that have closed count too.
  std::vector<GroupStatus> groups;
};

struct QueueStatus {
  Counts counts;  // Since the daemon started.
  std::vector<JobStatus> jobs;
};

}  // namespace gradbus::queue
