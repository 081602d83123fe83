#pragma once

#include <cstdint>

#include "base/clock.h"
#include "base/net_address.h"
#include "daemon/engine/cuda/cuda_engine.h"
#include "daemon/queue/status.h"

namespace gradbus {

// A copy of the daemon's state, which other threads may look at.
struct DaemonStatus {
  Time now;
  Clock::duration uptime{};
  int threads = 0;
  const char* simd = "";
  size_t sessions = 0;
  uint64_t mapped_bytes = 0;
  bool draining = false;
  bool idle = false;
  bool reload_failed = false;
  queue::QueueStatus queue;
  engine::CudaStatus cuda;
  NetAddress peer_address;
  NetAddress control_address;
  NetAddress metrics_address;
};

// Returns how long the group has been forming, or at its current operation.
inline double WaitingSeconds(const queue::GroupStatus& group, Time now) {
  return group.stall && group.failed_at == kNever ? Seconds(now - group.stall->since) : 0;
}

}  // namespace gradbus
