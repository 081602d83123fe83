// The interface between the queue, which decides what runs, and the engines, which run it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/clock.h"
#include "plan/fair_share.h"
#include "plan/plan.h"

namespace gradbus::engine {

// One operation that every rank on this node has submitted.
struct Work {
  plan::Priority priority() const { return {tenant, plan->spec().kind}; }

  const plan::Plan* plan = nullptr;
  plan::Tenant tenant;
  std::span<const Request* const> ranks;  // By rank. Those of other nodes are null.
  std::span<Time> arrivals;               // By rank. Agree() fills in those of other nodes.
};

// Runs one group's operations, one at a time. The host engine, the CUDA engine and the inter-node
// engine all implement it. Executors share their engine fairly, and none waits for another.
//
// An operation is Start(), then Agree() until it returns true, then Run() until it is done. Any of
// these throws an Error that lists the ranks concerned if the operation fails. The caller must then
// call Cancel(), and nothing afterwards. Only the event loop calls an executor.
//
// When an operation is done, every output on this node holds its result, and the executor touches
// no rank's memory any more. On the host, that means that the threads have stored the last step. On
// GPUs, the last kernel has completed, and is not merely queued. Across nodes, this node also has
// every other node's statistics, but the others may not be done yet.
class GroupExecutor {
 public:
  struct Progress {
    bool advanced = false;        // Whether the call got anywhere.
    uint64_t finished_steps = 0;  // The results of that many steps are written.
    bool done = false;
  };

  // No operation may be running.
  virtual ~GroupExecutor() = default;

  // Begins an operation, and borrows what `work` points to until it is done or cancelled. The
  // inputs of the first step must be ready.
  virtual void Start(const Work& work) = 0;
  // Returns whether every node has started the same operation. Until then no rank's memory is
  // written.
  virtual bool Agree() { return true; }
  // Works on the first `ready_steps` steps without blocking. Adds to `stats` in a fixed order, so
  // that their value does not depend on timing.
  virtual Progress Run(uint64_t ready_steps, OpStats& stats) = 0;
  // Stops the operation. It blocks only until running threads or kernels have let go of its memory.
  virtual void Cancel() = 0;

  // Whether threads or kernels have work of the operation. If so, Run() needs to be polled.
  virtual bool busy() const = 0;
  // Returns the ranks of the nodes that Agree() is still waiting for.
  virtual RankSet AbsentRanks() const { return {}; }
};

class Engine {
 public:
  virtual ~Engine() = default;

  // The executor must not outlive the engine.
  virtual std::unique_ptr<GroupExecutor> CreateExecutor() = 0;
};

// The engines of a node, by the kind of memory that they work on.
struct Engines {
  Engine& host;
  Engine& gpu;
};

}  // namespace gradbus::engine
