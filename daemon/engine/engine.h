// The interface between the queue, which decides what runs, and the engines, which run it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/clock.h"
#include "daemon/engine/gpu_activity.h"
#include "plan/fair_share.h"
#include "plan/plan.h"

namespace gradbus::engine {

// One operation that every rank on this node has submitted.
struct Work {
  plan::Priority priority() const { return {tenant, plan->spec().kind}; }

  // Returns the index of a rank among this node's, or -1.
  int LocalIndexOf(int rank) const {
    const auto found = std::ranges::lower_bound(ranks, rank);
    return found != ranks.end() && *found == rank ? static_cast<int>(found - ranks.begin()) : -1;
  }

  bool IsAwaited() const { return awaited == nullptr || *awaited; }
  void NoteGpuPath(uint8_t path) const {
    if (activity != nullptr) activity->paths |= path;
  }
  void NoteGpuSpan(const GpuActivity::Span& span) const {
    if (activity != nullptr && activity->spans.size() < GpuActivity::kMaxSpans)
      activity->spans.push_back(span);
  }

  const plan::Plan* plan = nullptr;
  plan::Tenant tenant;
  // This node's ranks in ascending order, and their requests. On one node, an index is a rank.
  std::span<const int> ranks;
  std::span<const Request* const> requests;
  // It begins with those of `ranks`. Agree() adds what it learns of other nodes' ranks.
  std::vector<Arrival>* arrivals = nullptr;
  // If the group spans nodes, what InterNodeEngine::LocateGpus() has said of each of its ranks.
  std::span<const int> gpus{};  // NOLINT(readability-redundant-member-init)
  GpuActivity* activity = nullptr;
  // Becomes true once a stream or a thread needs the result. Until then, kernels may be held for a
  // batch. Null counts as true.
  const bool* awaited = nullptr;
};

// Runs one group's operations, one at a time. The host engine, the CUDA engine and the inter-node
// engine all implement it. Executors share their engine fairly, and none waits for another. A group
// that overlaps its operations has an executor for each that is in flight.
//
// An operation is Start(), then Agree() until it returns true, then Run() until it is done. Any of
// these throws an Error that lists the ranks concerned if the operation fails. The caller must then
// call Cancel(), and nothing afterwards. Only the event loop calls an executor.
//
// When an operation is done, every output on this node holds its result, and the executor touches
// no rank's memory any more. On the host, that means that the threads have stored the last step. On
// GPUs, the last kernel or copy has completed, and is not merely queued. Across nodes, this node
// also has every other node's statistics, but the others may not be done yet.
class GroupExecutor {
 public:
  struct Progress {
    bool advanced = false;        // Whether the call got anywhere.
    uint64_t finished_steps = 0;  // The results of that many steps are written.
    bool done = false;
  };

  // No operation may be running.
  virtual ~GroupExecutor() = default;

  // Begins an operation, and borrows what `work` points to until it is done or cancelled.
  virtual void Start(const Work& work) = 0;
  // Returns whether every node has started the same operation. Until then no rank's memory is
  // written. It may read the inputs of the first step once they are ready.
  virtual bool Agree(bool /*inputs_ready*/) { return true; }
  // Works on the first `ready_steps` steps without blocking. Adds to `stats` in a fixed order, so
  // that their value does not depend on timing.
  virtual Progress Run(uint64_t ready_steps, OpStats& stats) = 0;
  // Stops the operation. It blocks only until running threads or kernels have let go of its memory.
  virtual void Cancel() = 0;

  // Whether threads or kernels have work of the operation. If so, Run() needs to be polled.
  virtual bool busy() const = 0;
  // Returns the ranks of the nodes that Agree() knows not to have come.
  virtual RankSet AbsentRanks() const { return {}; }
  // Returns the ranks of all nodes that handed in a non-finite value, once an operation is done. It
  // returns nothing if there is only this node.
  virtual std::optional<RankList> NonfiniteRanks() const { return std::nullopt; }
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
