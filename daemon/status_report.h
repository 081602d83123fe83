// Turns the queue's status into the control service's message. Neither side knows the other.
#pragma once

#include "base/clock.h"
#include "daemon/control/server.h"
#include "daemon/engine/cuda/cuda_engine.h"
#include "daemon/queue/status.h"

namespace gradbus {

namespace v1 {
class Group;
}

struct NodeStatus {
  Time now;
  Clock::duration uptime{};
  int threads = 0;
  const char* simd = "";
  size_t sessions = 0;
  queue::QueueStatus queue;
  engine::CudaStatus cuda;
  NetAddress peer_address;
};

// Without the ranks' GPUs.
void FillGroupReport(const queue::GroupStatus& group, Time now, v1::Group& report);
void FillStatusReport(const NodeStatus& status, v1::GetStatusResponse& report);

}  // namespace gradbus
