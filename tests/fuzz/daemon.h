// The daemon's real queue, plans and host engine, without its event loop. In place of the kernels,
// daemon.cc checks every range that they would touch.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <span>
#include <vector>

#include "daemon/engine/host/host_engine.h"
#include "daemon/queue/queue.h"
#include "daemon/session/quotas.h"
#include "shm/channel.h"

namespace gradbus::fuzz {

inline constexpr StagingGeometry kStaging = {2, 4096};

// Aborts, which libFuzzer reports together with the input.
void Require(bool condition, const char* otherwise);

// A sealed memfd whose pages cost nothing until they are touched.
UniqueFd SparseFile(size_t bytes);

// Mostly small, since few large numbers are valid.
uint64_t Number(FuzzedDataProvider& input);

class Daemon {
 public:
  Daemon();
  // Requires that nothing is left.
  ~Daemon();

  // Kernels may touch no other memory.
  static void Allow(std::span<const std::byte> memory);
  void Turn();

  session::QuotaTracker tracker;
  engine::HostEngine engine{1, [] {}};
  queue::Queue queue{{engine, engine}, kStaging, [](const auto&...) {}};
};

}  // namespace gradbus::fuzz
