// Works out, as pure arithmetic, whether the files that are left make up a commit, and which pieces
// must move so that each node again holds what placement.h says.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/ranks.h"
#include "client/snapshot/file.h"
#include "client/snapshot/placement.h"

namespace gradbus::client::snapshot {

// An entry, and where it was found.
struct Piece {
  Entry entry;
  uint64_t file = 0;   // The number in its id.
  int64_t holder = 0;  // A rank that has the file.
};

// The pieces of one commit in some set of files.
class Catalog {
 public:
  void Add(const Piece& piece);

  // Returns the buffers that `rank` has committed, by name, or null if no file lists them.
  const std::map<uint64_t, Entry>* BuffersOf(int rank) const;
  // Returns the longest piece of `buffer` that begins at byte `begin`, cutting one to fit.
  std::optional<Piece> PieceAt(const Entry& buffer, uint64_t begin) const;
  // Returns pieces that make up all of `buffer`, in order.
  std::optional<std::vector<Piece>> Cover(const Entry& buffer) const;

  // Identifies a buffer's bytes. All replicas share one.
  using Key = std::pair<uint64_t, int>;
  static Key KeyOf(const Entry& buffer) {
    return {buffer.name, buffer.replicated != 0 ? -1 : buffer.rank};
  }

 private:
  std::map<int, std::map<uint64_t, Entry>> buffers_;
  std::map<Key, std::vector<Piece>> pieces_;
};

// What the ranks must do to be restored from a commit.
struct RepairPlan {
  struct Transfer {
    Piece source;
    int receiver = 0;
    size_t entry = 0;  // Of the receiver's new file.
  };

  RankSet lacking;  // The ranks whose buffers cannot be found. With any, the rest is empty.
  std::vector<std::vector<Entry>> files;  // Each rank's new file, which is empty if it needs none.
  std::vector<Transfer> transfers;
};

// `former_ranks` says which rank of the commit each present rank was, or -1 if that is not known.
RepairPlan PlanRepair(const Nodes& nodes, std::span<const int> former_ranks,
                      std::span<const Piece> pieces);

}  // namespace gradbus::client::snapshot
