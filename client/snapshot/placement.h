// Decides, as pure arithmetic, which rank copies which piece of a commit, and where it is mirrored.
//
// Each node holds all that its own ranks have committed, so a rank is restored from local memory.
// What only one node holds is mirrored to the next. A buffer with replicas on two nodes therefore
// never crosses the network.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "client/snapshot/buffer.h"
#include "client/snapshot/file.h"

namespace gradbus::client::snapshot {

// Which ranks share a node, and which rank holds each one's mirror.
class Nodes {
 public:
  Nodes() = default;
  // Takes the address of each rank's daemon.
  explicit Nodes(std::span<const uint64_t> daemons);

  size_t count() const { return ranks_.size(); }
  int world_size() const { return static_cast<int>(node_of_.size()); }
  // Nodes are numbered in the order of their lowest ranks.
  size_t NodeOf(int rank) const { return node_of_[rank]; }
  const std::vector<int>& RanksOn(size_t node) const { return ranks_[node]; }
  // Returns a rank of the next node. There must be several nodes.
  int MirrorOf(int rank) const;
  std::vector<int> MirroredBy(int rank) const;

 private:
  std::vector<size_t> node_of_;
  std::vector<std::vector<int>> ranks_;
};

// What a rank tells the others of one replicated buffer.
struct Replica {
  uint64_t name = 0;  // 0 pads a list.
  uint64_t size = 0;
  uint64_t fingerprint = 0;
};

// One rank's file in one commit.
struct FilePlan {
  std::vector<Entry> entries;
  std::vector<Buffer> sources;  // The buffer of each entry.
  uint64_t bytes = 0;
  uint64_t mirrored_bytes = 0;  // The file's first bytes, which its mirror holds.
};

// Plans the file of `rank`. `replicas` has every rank's list, each padded to the same length.
// Throws kMismatch, on every rank, if two replicas differ.
FilePlan PlanFile(const Nodes& nodes, int rank, std::span<const Buffer> buffers,
                  std::span<const Replica> replicas);

}  // namespace gradbus::client::snapshot
