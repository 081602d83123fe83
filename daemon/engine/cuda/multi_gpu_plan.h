// Sorts an operation's transfers by the GPUs that they involve. It is pure arithmetic.
#pragma once

#include <vector>

#include "plan/transfers.h"

namespace gradbus::engine::cuda {

// A GPU's number in a group is its node's number times this, plus its number on that node.
inline constexpr int kGpusPerNode = 1 << 15;

// Says on which GPU each rank of a group is.
struct RankGpus {
  bool IsLocal(int gpu) const { return gpu / kGpusPerNode == node; }

  std::vector<int> gpu_of;  // By rank.
  int node = 0;             // This node's number.
};

// Transfers of one stage among the same GPUs, which one kind of NCCL call can carry.
struct TransferSet {
  // Returns, in order, the ranks on `gpu` whose inputs these transfers read.
  std::vector<int> InputRanks(const RankGpus& ranks, int gpu) const;

  OpSpec spec;
  std::vector<int> gpus;  // In ascending order.
  bool scatters = false;  // Each transfer is a reduction whose destinations are on one GPU.
  std::vector<plan::SplitTransfer> transfers;
};

// Returns the transfer sets of each stage that `positions` has. The sets of one stage may run at
// the same time. Sets that involve no GPU of this node are left out.
std::vector<std::vector<TransferSet>> PlanAcrossGpus(const plan::Plan& plan, Range positions,
                                                     const RankGpus& ranks);

}  // namespace gradbus::engine::cuda
