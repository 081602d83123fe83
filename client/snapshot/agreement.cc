#include "client/snapshot/agreement.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>
#include <vector>

namespace gradbus::client::snapshot {
namespace {

template <class T>
std::vector<T> GatherJoined(Peers& peers, const std::vector<T>& own) {
  std::vector<T> all;
  for (const std::vector<T>& list : peers.AllGatherLists(own))
    all.insert(all.end(), list.begin(), list.end());
  return all;
}

// Returns the lineage whose commits count. Files count only if a survivor or a launcher vouches for
// them, since a lingering process of an earlier job with the same name may have kept them.
uint64_t ChooseLineage(std::span<const Candidate> ranks, std::span<const FileHeader> headers) {
  uint64_t lineage = 0;
  for (const Candidate& rank : ranks) {
    if (rank.history.lineage == 0) continue;
    if (lineage != 0 && lineage != rank.history.lineage) {
      Throw(ErrorCode::kMismatch,
            "the ranks hold snapshots of different jobs; end the processes of the earlier job");
    }
    lineage = rank.history.lineage;
  }
  if (lineage != 0) return lineage;
  const auto newest = std::ranges::max_element(
      headers, {}, [](const FileHeader& header) { return header.commit.serial; });
  const bool vouched = std::ranges::any_of(ranks, &Candidate::has_launcher);
  return vouched && newest != headers.end() && newest->commit.lineage != 0 ? newest->commit.lineage
                                                                           : ranks[0].random;
}

std::vector<int> FormerRanks(const Commit& commit, std::span<const Candidate> ranks,
                             std::span<const FileHeader> headers) {
  std::vector<int> former(ranks.size(), -1);
  for (int rank = 0; std::cmp_less(rank, ranks.size()); ++rank) {
    if (std::cmp_equal(commit.world_size, ranks.size())) former[rank] = rank;
    for (const FileHeader& header : headers) {
      if (header.commit.id == commit.id && header.alias.rank == rank &&
          std::cmp_equal(header.alias.world_size, ranks.size())) {
        former[rank] = header.alias.former_rank;
      }
    }
    for (const History::Role& role : ranks[rank].history.roles) {
      if (role.commit == commit.id) former[rank] = static_cast<int>(role.rank);
    }
  }
  return former;
}

std::vector<Piece> PiecesOf(const Commit& commit, const FileMap& files, int holder) {
  std::vector<Piece> pieces;
  for (const auto& [number, file] : files) {
    for (const Entry& entry : file->ReadEntries(commit.id).value_or(std::vector<Entry>()))
      pieces.push_back({entry, number, holder});
  }
  return pieces;
}

[[noreturn]] void ThrowLost(const RankSet& lacking, bool unknown_ranks) {
  throw Error(
      ErrorCode::kMismatch,
      fmt::format("the last committed step cannot be restored for {}, {}; restart the job from a "
                  "checkpoint on disk",
                  DescribeRanks(lacking),
                  unknown_ranks ? "which did not commit it and cannot tell whose place they take"
                                : "since every node that held a copy has lost it"),
      RankList::Of(lacking));
}

}  // namespace

Agreement Agree(Peers& peers, const Candidate& own, const FileMap& files) {
  const std::vector<Candidate> ranks = peers.AllGather(own);
  std::vector<uint64_t> daemons(ranks.size());
  std::ranges::transform(ranks, daemons.begin(), &Candidate::daemon);
  Agreement agreement;
  const Nodes& nodes = agreement.nodes = Nodes(daemons);

  // The ranks of a node have the same files, so each speaks for a share of them.
  const std::vector<int>& neighbours = nodes.RanksOn(nodes.NodeOf(peers.rank()));
  FileMap share;
  std::vector<FileHeader> headers;
  for (const auto& [number, file] : files) {
    if (neighbours[(number >> 1) % neighbours.size()] != peers.rank()) continue;
    share.emplace(number, file);
    headers.push_back(file->ReadHeader());
  }
  headers = GatherJoined(peers, headers);

  History& history = agreement.history;
  history.lineage = ChooseLineage(ranks, headers);
  for (const Candidate& rank : ranks) {
    history.last_serial = std::max(history.last_serial, rank.history.last_serial);
    history.confirmed = std::max(history.confirmed, rank.history.confirmed);
  }
  std::map<std::pair<uint64_t, uint64_t>, Commit, std::greater<>> commits;
  for (const FileHeader& header : headers) {
    const Commit& commit = header.commit;
    history.last_serial = std::max(history.last_serial, commit.serial);
    if (commit.lineage != history.lineage) continue;
    history.confirmed = std::max(history.confirmed, header.confirmed);
    if (commit.id != 0) commits[{commit.serial, commit.id}] = commit;
  }

  RankSet lacking = AllRanks(peers.world_size());
  bool unknown_ranks = false;
  for (const Commit& commit : std::views::values(commits)) {
    if (commit.serial < history.confirmed) break;
    const std::vector<int> former = FormerRanks(commit, ranks, headers);
    RepairPlan repair =
        PlanRepair(nodes, former, GatherJoined(peers, PiecesOf(commit, share, peers.rank())));
    if (repair.lacking.none()) {
      agreement.commit = commit;
      agreement.former_rank = former[peers.rank()];
      agreement.repair = std::move(repair);
      return agreement;
    }
    lacking = repair.lacking;
    unknown_ranks = std::ranges::count(former, -1) != 0;
  }
  if (history.confirmed != 0) ThrowLost(lacking, unknown_ranks);
  return agreement;
}

}  // namespace gradbus::client::snapshot
