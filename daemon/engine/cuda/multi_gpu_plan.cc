#include "daemon/engine/cuda/multi_gpu_plan.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "daemon/engine/cuda/peer/peer_plan.h"

namespace gradbus::engine::cuda {
namespace {

// Whether any of the consecutive runs of `length` ranks has ranks on two nodes.
bool RunsSpanNodes(const RankGpus& ranks, uint32_t length) {
  for (size_t rank = 1; rank < ranks.gpu_of.size(); ++rank) {
    const auto node = [&](size_t of) { return ranks.gpu_of[of] / kMaxGpusPerNode; };
    if (rank % length != 0 && node(rank) != node(rank - 1)) return true;
  }
  return false;
}

bool StageSpansNodes(const plan::Plan& plan, Range positions, plan::Stage stage,
                     const RankGpus& ranks) {
  std::set<uint32_t> lengths;  // Of the runs of ranks within which its transfers stay.
  while (!positions.empty()) {
    const plan::Piece piece = plan.FirstPiece(positions);
    positions.begin += piece.range.elements.size();
    if (stage == plan::Stage::kAccumulate) {
      if (piece.accumulators.count != 0)
        lengths.insert(piece.sources.count / piece.accumulators.count);
    } else if (piece.destinations.count != 0) {
      lengths.insert(plan.spec().kind == OpKind::kAllGather ? piece.destinations.count
                                                            : plan.world_size());
    }
  }
  return std::ranges::any_of(lengths, std::bind_front(RunsSpanNodes, std::cref(ranks)));
}

class StagePlanner {
 public:
  StagePlanner(const RankGpus& ranks, OpKind kind, const StageOptions& options, StagePlan& plan)
      : ranks_(ranks), kind_(kind), options_(options), plan_(plan) {}

  void Add(const plan::Transfer& transfer) {
    Lanes& lanes = LanesOf(transfer);
    if (!lanes.has_local) return;
    if (lanes.cliques.size() == 1 && !options_.always_nccl)
      return plan_.within_cliques[lanes.cliques[0]].push_back(transfer);

    const int destination = ranks_.clique_of[transfer.destinations.ranks.first];
    bool scatters = IsReducing(kind_);
    for (auto next = transfer.destinations.ranks.begin();
         scatters && next != transfer.destinations.ranks.end(); ++next) {
      scatters = ranks_.clique_of[*next] == destination;
    }
    // NCCL pads each clique's region to the largest, so each is balanced by itself.
    int region = scatters ? destination : -1;
    if (!IsReducing(kind_)) region = ranks_.clique_of[transfer.sources.ranks.first];
    LoadBalancer& balancer =
        lanes.balancers.try_emplace(region, options_.min_lane_elements).first->second;
    plan::Transfer part = transfer;
    for (const auto [count, lane] :
         balancer.Divide(transfer.range.elements.size(), lanes.numbers)) {
      part.range.elements.end = part.range.elements.begin + count;
      SetOf(lanes, lane, scatters).transfers.push_back(part);
      part.range.elements.begin += count;
      part.range.position += count;
    }
  }

 private:
  // The lanes among some ranks.
  struct Lanes {
    std::vector<int> cliques;
    std::vector<std::vector<int>> gpus;  // By lane, and then by clique.
    std::vector<int> numbers;            // From 0 on.
    bool has_local = false;
    std::map<int, LoadBalancer> balancers;
    std::map<std::pair<int, bool>, size_t> sets;  // By lane and TransferSet::scatters.
  };

  // Transfers with the same ranks share their lanes, so that a large group's are found only once.
  Lanes& LanesOf(const plan::Transfer& transfer) {
    // Except in a scatter, one side's ranks include the other's.
    std::pair key = {transfer.sources.ranks, transfer.destinations.ranks};
    if (kind_ != OpKind::kScatter) (IsReducing(kind_) ? key.second : key.first) = {};
    const auto [entry, is_new] = lanes_.try_emplace(key);
    Lanes& lanes = entry->second;
    if (!is_new) return lanes;
    std::map<int, std::set<int>> gpus;  // By clique.
    for (const plan::Ranks& side : {key.first, key.second}) {
      for (const int rank : side) gpus[ranks_.clique_of[rank]].insert(ranks_.gpu_of[rank]);
    }
    size_t count = kMaxGpusPerNode;
    for (const auto& [clique, members] : gpus) count = std::min(count, members.size());
    lanes.gpus.resize(count);
    lanes.numbers.resize(count);
    std::iota(lanes.numbers.begin(), lanes.numbers.end(), 0);
    for (const auto& [clique, members] : gpus) {
      lanes.cliques.push_back(clique);
      lanes.has_local |= ranks_.IsLocal(clique);
      auto next = members.begin();
      for (std::vector<int>& lane : lanes.gpus) lane.push_back(*next++);
    }
    return lanes;
  }

  TransferSet& SetOf(Lanes& lanes, int lane, bool scatters) {
    const auto [known, is_new] = lanes.sets.try_emplace({lane, scatters});
    if (is_new) {
      const auto [set, added] = sets_.try_emplace({lanes.gpus[lane], scatters}, plan_.sets.size());
      if (added) plan_.sets.push_back({lanes.gpus[lane], lanes.cliques, scatters, {}});
      known->second = set->second;
    }
    return plan_.sets[known->second];
  }

  const RankGpus& ranks_;
  const OpKind kind_;
  const StageOptions& options_;
  StagePlan& plan_;
  std::map<std::pair<plan::Ranks, plan::Ranks>, Lanes> lanes_;
  std::map<std::pair<std::vector<int>, bool>, size_t> sets_;  // Their indices in the plan.
};

}  // namespace

std::vector<int> FindCliques(std::span<const int> gpus,
                             const std::function<bool(int, int)>& have_peer_access) {
  struct Clique {
    std::vector<int> gpus;
    size_t ranks = 0;
  };
  std::vector<Clique> cliques;
  std::map<int, int> clique_of;  // By GPU.
  for (const int gpu : std::set(gpus.begin(), gpus.end())) {
    const size_t ranks = std::ranges::count(gpus, gpu);
    auto clique = std::ranges::find_if(cliques, [&](const Clique& each) {
      return each.ranks + ranks <= kMaxRanksPerClique &&
             std::ranges::all_of(each.gpus, std::bind_front(have_peer_access, gpu));
    });
    if (clique == cliques.end()) clique = cliques.emplace(clique);
    clique->gpus.push_back(gpu);
    clique->ranks += ranks;
    clique_of[gpu] = clique->gpus[0];
  }
  std::vector<int> found;
  for (const int gpu : gpus) found.push_back(clique_of[gpu]);
  return found;
}

StagePlan PlanStage(const plan::Plan& plan, Range positions, plan::Stage stage,
                    const RankGpus& ranks, const StageOptions& options) {
  std::vector<int> local_ranks;
  for (int rank = 0; rank < std::ssize(ranks.gpu_of); ++rank) {
    if (ranks.IsLocal(ranks.gpu_of[rank])) local_ranks.push_back(rank);
  }
  StagePlan result;
  result.spans_nodes = StageSpansNodes(plan, positions, stage, ranks);
  StagePlanner planner(ranks, plan.spec().kind, options, result);
  for (const plan::Transfer& transfer : plan::TransfersOf(plan, positions, local_ranks)) {
    if (transfer.stage == stage) planner.Add(transfer);
  }
  return result;
}

}  // namespace gradbus::engine::cuda
