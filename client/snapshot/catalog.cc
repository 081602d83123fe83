#include "client/snapshot/catalog.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace gradbus::client::snapshot {
namespace {

// A rank that is to hold the buffers of a former rank on its node.
struct Duty {
  int rank;
  int former_rank;
  bool is_mirror;
};

class RepairPlanner {
 public:
  RepairPlanner(const Nodes& nodes, std::span<const Piece> pieces)
      : nodes_(nodes), local_(nodes.count()) {
    for (const Piece& piece : pieces) {
      everywhere_.Add(piece);
      local_[nodes.NodeOf(static_cast<int>(piece.holder))].Add(piece);
    }
  }

  RepairPlan Plan(std::span<const int> former_ranks) && {
    std::vector<Duty> duties;
    for (int rank = 0; rank < nodes_.world_size(); ++rank) {
      plan_.lacking[rank] = !NoteNeeds(rank, former_ranks[rank]);
      duties.push_back({rank, former_ranks[rank], false});
      if (nodes_.count() > 1) duties.push_back({nodes_.MirrorOf(rank), former_ranks[rank], true});
    }
    if (plan_.lacking.any()) return std::move(plan_);
    plan_.files.resize(nodes_.world_size());
    for (const Duty& duty : duties) Fulfil(duty);
    for (std::vector<Entry>& entries : plan_.files) LayOut(entries);
    return std::move(plan_);
  }

 private:
  // Returns whether all that the rank needs is somewhere.
  bool NoteNeeds(int rank, int former_rank) {
    const auto* buffers = everywhere_.BuffersOf(former_rank);
    return buffers != nullptr &&
           std::ranges::all_of(std::views::values(*buffers), [&](const Entry& buffer) {
             needed_on_[Catalog::KeyOf(buffer)].insert(nodes_.NodeOf(rank));
             return everywhere_.Cover(buffer).has_value();
           });
  }

  void Fulfil(const Duty& duty) {
    const size_t node = nodes_.NodeOf(duty.rank);
    std::vector<Entry>& file = plan_.files[duty.rank];
    const size_t size_before = file.size();
    const auto& buffers = *everywhere_.BuffersOf(duty.former_rank);
    for (const Entry& buffer : std::views::values(buffers)) {
      const Catalog::Key key = Catalog::KeyOf(buffer);
      if ((!duty.is_mirror || needed_on_[key].size() == 1) && planned_.emplace(node, key).second)
        FetchMissing(buffer, duty.rank);
    }
    if (file.size() == size_before && local_[node].BuffersOf(duty.former_rank) != nullptr) return;
    for (Entry buffer : std::views::values(buffers)) {
      buffer.begin = buffer.length = 0;
      file.push_back(buffer);
    }
  }

  void FetchMissing(const Entry& buffer, int receiver) {
    for (uint64_t begin = 0; begin < buffer.size;) {
      std::optional<Piece> piece = local_[nodes_.NodeOf(receiver)].PieceAt(buffer, begin);
      if (!piece) {
        // NOLINTNEXTLINE(bugprone-unchecked-optional-access): NoteNeeds() has found every piece.
        piece = everywhere_.PieceAt(buffer, begin).value();
        plan_.transfers.push_back({*piece, receiver, plan_.files[receiver].size()});
        plan_.files[receiver].emplace_back(piece->entry).rank = buffer.rank;
      }
      begin += piece->entry.length;
    }
  }

  const Nodes& nodes_;
  Catalog everywhere_;
  std::vector<Catalog> local_;  // By node.
  std::map<Catalog::Key, std::set<size_t>> needed_on_;
  std::set<std::pair<size_t, Catalog::Key>> planned_;
  RepairPlan plan_;
};

}  // namespace

void Catalog::Add(const Piece& piece) {
  buffers_[piece.entry.rank].try_emplace(piece.entry.name, piece.entry);
  if (piece.entry.length != 0) pieces_[KeyOf(piece.entry)].push_back(piece);
}

const std::map<uint64_t, Entry>* Catalog::BuffersOf(int rank) const {
  const auto found = buffers_.find(rank);
  return found != buffers_.end() ? &found->second : nullptr;
}

std::optional<Piece> Catalog::PieceAt(const Entry& buffer, uint64_t begin) const {
  const auto found = pieces_.find(KeyOf(buffer));
  if (found == pieces_.end()) return std::nullopt;
  std::optional<Piece> longest;
  for (const Piece& piece : found->second) {
    const uint64_t end = std::min(buffer.size, piece.entry.begin + piece.entry.length);
    if (piece.entry.begin > begin || end <= begin + (longest ? longest->entry.length : 0)) continue;
    longest = piece;
    longest->entry.offset += begin - piece.entry.begin;
    longest->entry.begin = begin;
    longest->entry.length = end - begin;
  }
  return longest;
}

std::optional<std::vector<Piece>> Catalog::Cover(const Entry& buffer) const {
  std::vector<Piece> cover;
  for (uint64_t begin = 0; begin < buffer.size; begin += cover.back().entry.length) {
    const std::optional<Piece> piece = PieceAt(buffer, begin);
    if (!piece) return std::nullopt;
    cover.push_back(*piece);
  }
  return cover;
}

RepairPlan PlanRepair(const Nodes& nodes, std::span<const int> former_ranks,
                      std::span<const Piece> pieces) {
  return RepairPlanner(nodes, pieces).Plan(former_ranks);
}

}  // namespace gradbus::client::snapshot
