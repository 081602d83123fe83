// The seam between the queue, which decides what runs, and an engine, which runs it.
#pragma once

#include <memory>
#include <span>

#include "base/operation.h"
#include "base/rank_port.h"
#include "daemon/plan/plan.h"

namespace gradbus::plan {

// Runs one group's work, one slice at a time. Lanes share their engine fairly and never wait for
// each other. Only the daemon's event loop calls a lane.
class Lane {
 public:
  static constexpr uint64_t kMaxSliceSteps = 256;

  // The lane must be idle.
  virtual ~Lane() = default;

  // Begins the non-empty `steps` of `plan` on the memory of `ranks`. The lane must be idle, and
  // borrows its arguments until it is idle again.
  virtual void Start(const Plan& plan, std::span<const Request* const> ranks, Range steps) = 0;

  // If the slice has written all its results: adds what it saw to `stats` in step order, so that
  // the sum does not depend on timing, makes the lane idle and returns true.
  virtual bool TryFinish(OpStats& stats) = 0;

  // Makes the lane idle. Blocks only until the steps that threads have in hand are over.
  virtual void Cancel() = 0;
};

class Executor {
 public:
  virtual ~Executor() = default;

  // The lane must not outlive the executor.
  virtual std::unique_ptr<Lane> OpenLane() = 0;
};

}  // namespace gradbus::plan
