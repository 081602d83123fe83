// The seams around a group's work across nodes: the queue drives a Crossing, the cluster opens and
// connects it, and engines talk to their peers through a Post. Only the event loop calls these.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "daemon/plan/executor.h"
#include "daemon/plan/layout.h"

namespace gradbus::plan {

// Runs one group's operations together with the group's other nodes. An operation is Start(),
// Agree() until it returns true, and Run() until it is done. These throw if it fails; call Cancel()
// next, and nothing afterwards.
class Crossing {
 public:
  struct Owner {
    Tenant tenant;
    // There may be something to do.
    std::function<void()> wake;
    // The ranks of this node that hold up the operation of that number.
    std::function<RankSet(uint64_t)> awaited;
  };
  struct Progress {
    bool moved = false;
    uint64_t finished_steps = 0;
    bool done = false;
  };

  virtual ~Crossing() = default;

  // What the other nodes need in order to reach this one.
  virtual std::string Card() const = 0;
  // Takes every node's card. Operations wait for it.
  virtual void Connect(const std::vector<std::string>& cards) = 0;
  // Borrows the functions until Cancel().
  virtual void Serve(Owner owner) = 0;

  // Call it once this node's ranks have their first step ready. `ranks` has nulls for the others,
  // whose `arrivals` it fills in. It borrows all three until the operation is done.
  virtual void Start(const Plan& plan, std::span<const Request* const> ranks,
                     std::span<Time> arrivals) = 0;
  // Whether every node has started the same operation. Until then no rank's memory is written.
  virtual bool Agree() = 0;
  // Works on the first `ready_steps` steps. Once done, `stats` are the same on every node.
  virtual Progress Run(uint64_t ready_steps, OpStats& stats) = 0;
  // Blocks only until the work that threads or kernels have in hand is over.
  virtual void Cancel() = 0;
  // Whether threads have work of it, whose end does not call `wake`.
  virtual bool busy() const = 0;

  // The ranks of the nodes that have not started the operation.
  virtual RankSet Absent() const = 0;
  // Asks the other nodes which of their ranks hold up the next operation to finish.
  virtual void Inquire() = 0;
  // Nothing until all have answered.
  virtual std::optional<RankSet> Answer() = 0;
};

// How this node reaches a group's others.
struct Path {
  std::string interface;
  Milliseconds timeout{};  // Within which a silent node is given up.
};

class Fabric {
 public:
  virtual ~Fabric() = default;

  // Throws if the network cannot be used. The crossing must not outlive the fabric.
  virtual std::unique_ptr<Crossing> Open(const Layout& layout, const Path& path) = 0;
};

// Short messages between a group's nodes. A topic and a number name each.
class Post {
 public:
  enum class Topic : uint8_t {
    kPing,
    kPong,
    kQuestion,
    kAnswer,
    kArrival,
    kDissent,
    kTally,
    kGpuOrder,
    kNcclId,
  };
  struct Note {
    std::string bytes;
    Time received;
  };

  virtual ~Post() = default;

  virtual const Layout& layout() const = 0;
  virtual void Send(int node, Topic topic, uint64_t number, std::string_view bytes) = 0;
  virtual std::optional<Note> Take(int node, Topic topic, uint64_t number) = 0;
  // One note of each peer, in their order, or none until all have come.
  virtual std::vector<Note> TakeAll(Topic topic, uint64_t number) = 0;

  void SendAll(Topic topic, uint64_t number, std::string_view bytes) {
    for (const int node : layout().Peers()) Send(node, topic, number, bytes);
  }
};

// An engine with a way of its own to other nodes' memory.
class FarExecutor {
 public:
  virtual ~FarExecutor() = default;

  // Every node must start the same slices. The requests of other nodes' ranks name only their GPU.
  // The lane borrows `post`.
  virtual std::unique_ptr<Lane> OpenLaneAcross(const Tenant& tenant, Post& post) = 0;
};

}  // namespace gradbus::plan
