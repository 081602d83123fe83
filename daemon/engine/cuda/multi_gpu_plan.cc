#include "daemon/engine/cuda/multi_gpu_plan.h"

#include <algorithm>
#include <utility>

namespace gradbus::engine::cuda {

std::vector<int> TransferSet::InputRanks(const RankGpus& ranks, int gpu) const {
  RankSet found;
  for (const plan::SplitTransfer& split : transfers) {
    if (!split.transfer.reads_inputs()) continue;
    for (const int rank : split.transfer.sources.ranks) found[rank] = ranks.gpu_of[rank] == gpu;
  }
  return Members(found);
}

std::vector<std::vector<TransferSet>> PlanAcrossGpus(const plan::Plan& plan, Range positions,
                                                     const RankGpus& ranks) {
  std::vector<int> local_ranks;
  for (int rank = 0; rank < std::ssize(ranks.gpu_of); ++rank) {
    if (ranks.IsLocal(ranks.gpu_of[rank])) local_ranks.push_back(rank);
  }
  std::vector<std::vector<TransferSet>> stages(2);
  const auto add = [&](const plan::Transfer& transfer) {
    plan::SplitTransfer split = plan::Split(transfer, ranks.gpu_of);
    std::vector<int> gpus = split.Locations();
    if (std::ranges::none_of(gpus, [&](int gpu) { return ranks.IsLocal(gpu); })) return;
    std::ranges::sort(gpus);
    const bool scatters = IsReducing(plan.spec().kind) && split.destinations.size() == 1;
    std::vector<TransferSet>& sets = stages.at(static_cast<size_t>(transfer.stage));
    auto set = std::ranges::find_if(sets, [&](const TransferSet& each) {
      return each.gpus == gpus && each.scatters == scatters;
    });
    if (set == sets.end())
      set = sets.insert(set, {plan::SpecOf(plan, transfer.stage), std::move(gpus), scatters, {}});
    set->transfers.push_back(std::move(split));
  };
  std::ranges::for_each(plan::TransfersOf(plan, positions, local_ranks), add);
  std::erase_if(stages, [](const auto& sets) { return sets.empty(); });
  return stages;
}

}  // namespace gradbus::engine::cuda
