#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/engine/cuda/nccl/communicator_pool.h"
#include "daemon/engine/cuda/nccl/launch_order.h"
#include "daemon/engine/tree_reduction.h"

namespace gradbus::engine::cuda {

// Sets up NCCL for one group that spans nodes. It shares the ids of the group's own communicators
// with the other nodes, and agrees with them on when each stage launches and on whether a round's
// sums could overflow. Only the event loop calls it.
class Bootstrap {
 public:
  // Borrows all three.
  Bootstrap(Connections& connections, CommunicatorPool& pool, LaunchOrder& order)
      : connections_(connections), pool_(pool), order_(order) {}
  Bootstrap(const Bootstrap&) = delete;
  Bootstrap& operator=(const Bootstrap&) = delete;
  // Aborts the communicators, which ends a collective that a peer never joined.
  ~Bootstrap();

  const plan::Topology& topology() const { return connections_.topology(); }

  // A stage that spans nodes is BeginStage(), MayLaunch() until it returns true, and EndStage().
  // `devices` are those on which it calls NCCL here. Any other stage may launch at once.
  void BeginStage(Devices devices);
  bool MayLaunch();
  void EndStage() { entry_.reset(); }

  // Returns the communicator for `gpus`, or null until its id has been shared. Keep calling it
  // until then, since that is what passes the id on.
  std::shared_ptr<Communicator> CommunicatorFor(const std::vector<int>& gpus,
                                                const Devices& regions);

  // Tells the other nodes of `gpus` whether this node's partial sums in their next round could
  // overflow. The result is one byte, which says whether any node's could.
  TreeReduction ReportOverflow(const std::vector<int>& gpus, bool may_overflow);

 private:
  struct GroupCommunicator {
    std::shared_ptr<Communicator> communicator;
    std::optional<TreeReduction> id;  // Only the first node's value is not empty.
  };

  // Returns the nodes that have any of `gpus`, whose nodes are in ascending order.
  static std::vector<int> NodesOf(const std::vector<int>& gpus);

  Connections& connections_;
  CommunicatorPool& pool_;
  LaunchOrder& order_;
  uint64_t stages_ = 0;
  std::optional<LaunchOrder::Entry> entry_;
  std::optional<TreeReduction> latest_proposal_;  // Empty once the entry has it.
  std::map<std::vector<int>, GroupCommunicator> communicators_;
  std::map<std::vector<int>, uint64_t> reports_;  // How many each set of GPUs has made.
};

}  // namespace gradbus::engine::cuda
