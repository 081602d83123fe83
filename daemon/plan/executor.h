// The seam between the queue, which decides what runs, and an engine, which runs it.
#pragma once

#include <memory>
#include <span>

#include "base/operation.h"
#include "base/rank_endpoint.h"
#include "daemon/plan/fair_share.h"
#include "daemon/plan/plan.h"

namespace gradbus::plan {

// Runs one group's work, one slice at a time. Lanes share their engine fairly and never wait for
// each other. Only the daemon's event loop calls a lane.
class Lane {
 public:
  // The lane must be idle.
  virtual ~Lane() = default;

  // The most steps that Start() takes.
  virtual uint64_t max_slice() const = 0;

  // Begins the non-empty `steps` of `plan` on the memory of `ranks`. The lane must be idle, and
  // borrows its arguments until it is idle again.
  virtual void Start(const Plan& plan, std::span<const Request* const> ranks, Range steps) = 0;

  // If the slice has written all its results: adds what it saw to `stats` in step order, so that
  // the sum does not depend on timing, makes the lane idle and returns true. If the slice has
  // failed, this or Start() throws an Error that lists the ranks concerned; call Cancel() next.
  virtual bool TryFinish(OpStats& stats) = 0;

  // Makes the lane idle. Blocks only until the work that threads or kernels have in hand is over.
  virtual void Cancel() = 0;
};

class Executor {
 public:
  virtual ~Executor() = default;

  // The lane must not outlive the executor.
  virtual std::unique_ptr<Lane> OpenLane(const Tenant& tenant, int world_size) = 0;
};

struct Executors {
  Executor& host;
  Executor& gpu;
};

}  // namespace gradbus::plan
