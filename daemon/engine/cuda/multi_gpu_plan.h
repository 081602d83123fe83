// Sorts an operation's transfers by the cliques that they involve. It is pure arithmetic.
//
// A clique is a set of GPUs on one node that all have peer access to each other. NCCL connects
// cliques. It does so in lanes, each of which has one GPU of every clique and carries an equal part
// of the data, so that a clique's sum leaves it once, over all its GPUs' links.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "plan/transfers.h"

namespace gradbus::engine::cuda {

// A GPU's number in a group is its node's number times this, plus its number on that node.
inline constexpr int kMaxGpusPerNode = 128;

// Says where each rank of a group is.
struct RankGpus {
  bool IsLocal(int gpu) const { return gpu / kMaxGpusPerNode == node; }

  std::vector<int> gpu_of;     // By rank.
  std::vector<int> clique_of;  // By rank. A clique has the number of its lowest GPU.
  int node = 0;                // This node's number.
};

// Returns the clique of each of a node's ranks, given their GPUs.
std::vector<int> FindCliques(std::span<const int> gpus,
                             const std::function<bool(int, int)>& have_peer_access);

// Transfers of one stage in the same lane, which one kind of NCCL call can carry.
struct TransferSet {
  std::vector<int> gpus;     // One of each clique.
  std::vector<int> cliques;  // Those of `gpus`, in ascending order.
  bool scatters = false;     // Each transfer is a reduction whose destinations are in one clique.
  std::vector<plan::Transfer> transfers;
};

// What this node does in one stage. All of it may run at the same time.
struct StagePlan {
  std::map<int, std::vector<plan::Transfer>> within_cliques;
  std::vector<TransferSet> sets;
  // Whether any node may have a set that spans nodes. All nodes find the same.
  bool spans_nodes = false;
};

struct StageOptions {
  uint64_t min_lane_elements = 0;  // A transfer is not cut into smaller parts than this.
  bool always_nccl = false;        // Even a transfer within a clique goes into a set.
};

StagePlan PlanStage(const plan::Plan& plan, Range positions, plan::Stage stage,
                    const RankGpus& ranks, const StageOptions& options);

}  // namespace gradbus::engine::cuda
