#pragma once

#include <sched.h>

#include <bitset>
#include <filesystem>
#include <span>
#include <vector>

namespace gradbus {

// Says which CPUs belong to each NUMA node, and where threads should run. Nodes are numbered here
// from 0, and only those count on which the daemon may run.
class NumaTopology {
 public:
  static constexpr size_t kMaxNodes = 64;
  using Nodes = std::bitset<kMaxNodes>;

  // Reads `root`/sys/devices/system/node. Where that says nothing, all of `allowed` are one node.
  NumaTopology(const std::filesystem::path& root, const cpu_set_t& allowed);
  // Returns this machine's topology, for the CPUs that the calling thread may use.
  static NumaTopology OfMachine();

  int nodes() const { return static_cast<int>(cpus_.size()); }
  const cpu_set_t& CpusOf(int node) const { return cpus_[node]; }
  cpu_set_t CpusOf(const Nodes& nodes) const;

  // Returns the nodes that have any of `cpus`, or all if none has.
  Nodes NodesWith(const cpu_set_t& cpus) const;

  // Returns a node for each of that many threads, in proportion to the nodes' CPUs.
  std::vector<int> Spread(int threads) const;
  // Returns the nodes that should read equal amounts of memory near each of `cpus`. Those are the
  // nodes with at least half as much as any other, or all if none has any. `cpus` may hold
  // anything.
  Nodes Nearest(std::span<const int> cpus) const;

 private:
  std::vector<cpu_set_t> cpus_;
};

}  // namespace gradbus
