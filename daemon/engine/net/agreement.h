#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/engine/net/link.h"

namespace gradbus::engine::net {

// Makes sure that all nodes run the same operation. Each tells every other a digest of its own, and
// waits for theirs, which is one trip and not a round trip. A small operation's data rides along.
class Agreement {
 public:
  // `ranks` has nulls for other nodes' ranks. It borrows all three, and Reach() fills in the rest
  // of `times`.
  Agreement(Link& link, uint64_t operation, std::span<const Request* const> ranks,
            std::span<Time> times);

  void Announce(int node, std::string_view cargo) const;
  // Returns whether all nodes have arrived and agree. Throws kMismatch if one does not.
  bool Reach();
  RankSet Absent() const;

  const Request& own() const { return *ranks_[first_rank_]; }
  // Once it is reached: whether any rank stages, what a node sent along, and each rank's GPU.
  bool staged() const { return staged_; }
  std::string_view CargoOf(int node) const { return cargo_[node]; }
  int GpuOf(int rank) const { return gpus_[rank]; }

 private:
  void Read(int node, const Link::Note& note);
  // Only a mismatch is worth sending every shape for.
  void Dissent(int node);
  void HearDissent(int node);

  Link& link_;
  const uint64_t operation_;
  const std::span<const Request* const> ranks_;
  const std::span<Time> times_;
  int first_rank_ = 0;
  uint64_t digest_ = 0;
  bool staged_ = false;
  std::string announcement_;
  std::vector<int> awaited_;
  std::vector<int> dissenters_;
  std::vector<std::string> cargo_;
  std::vector<int> gpus_;
};

}  // namespace gradbus::engine::net
