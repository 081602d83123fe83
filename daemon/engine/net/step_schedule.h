#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "daemon/engine/engine.h"
#include "plan/topology.h"
#include "plan/transfers.h"

namespace gradbus::engine::net {

// What this node computes, sends and receives for one step on host memory. The schedule is a few
// rounds. Each runs some kernels, and then exchanges at most one message with each other node.
// Every node derives its schedule from the same plan, so the messages need no description.
//
// A transfer takes three rounds:
//
//   pack      each node reduces its own ranks to a partial result, and sends it to a reducer node
//   combine   the reducer adds the partial results in the order of the nodes, and sends the result
//   copy      the other nodes that need the result copy it to their ranks
//
// A partial sum can overflow although the result fits. If any of a message's is not finite, the
// message grows a trailer, which has those sums again in the same order, scaled down.
//
// A transfer that reads accumulators starts one round later, in the round that completes them.
// Round 0 writes no rank's memory, and the network never touches any.
class StepSchedule {
 public:
  static constexpr int kRounds = 4;

  struct Options {
    uint64_t step = 0;
    uint64_t sequence = 0;  // Counts the steps in the order in which they start.
    // The number of nodes that own chunks in the steps that are in flight together.
    uint32_t busy_owners = 1;
    // Makes every node a reducer of everything, which needs only the first round's messages.
    bool every_node_combines = false;
  };

  // Borrows `work` and `topology` until the step has run.
  void Build(const Work& work, const plan::Topology& topology, const Options& options);

  bool HasKernels(int round) const { return !kernels_.at(round).empty(); }
  double TrafficOf(int round) const;
  // Runs a round's kernels on the calling thread. The round before must have received its messages.
  void Run(int round, OpStats& stats);
  // Returns the message to `node` that follows the round's kernels. It may be empty.
  std::span<std::byte> Outgoing(int round, int node) {
    const Region& region = regions_[RegionOf(round, node, true)];
    return {arena_.data() + region.start, region.overflowed ? region.capacity() : region.size};
  }
  // Returns the room for such a message from `node`, and whether one may have that length.
  std::span<std::byte> Incoming(int round, int node) {
    const Region& region = regions_[RegionOf(round, node, false)];
    return {arena_.data() + region.start, region.capacity()};
  }
  bool Expects(int round, int node, size_t bytes) const {
    const Region& region = regions_[RegionOf(round, node, false)];
    return bytes == region.size || bytes == region.capacity();
  }

 private:
  // An address in a rank's memory or, if `memory` is null, in a region of the arena.
  struct Address {
    std::byte* memory = nullptr;
    int rank = 0;
    size_t region = 0;
    size_t offset = 0;
  };
  using Addresses = std::vector<Address>;
  struct KernelCall {
    OpSpec spec;
    uint64_t count = 0;
    Addresses sources;
    Addresses destinations;
    bool reads_inputs = false;
    bool measured = false;
    // These four are as in KernelArgs.
    bool accumulates = false;
    bool makes_partials = false;
    uint32_t terms = 0;
    bool saturates = false;
    bool may_overflow = false;  // The partial sums that it makes or reads may have trailers.
  };
  // A transfer as this node sees it.
  struct LocalTransfer {
    plan::SplitTransfer nodes;
    KernelCall whole;  // The call that would do it all, but with only this node's addresses.
    int first_round = 0;
    bool sends_sources = false;  // Each source travels by itself, in place of partial results.
  };
  struct Region {
    size_t capacity() const { return size * (1 + growth); }

    size_t start = 0;
    size_t size = 0;
    size_t growth = 0;        // The room for a trailer, as a multiple of the size.
    bool overflowed = false;  // The trailer is in use.
  };

  Addresses FindLocal(const plan::Operands& operands, const plan::TensorRange& range) const;
  void AddTransfer(const plan::Transfer& transfer);
  std::vector<int> ChooseReducers(const LocalTransfer& local, const std::vector<int>& nodes) const;
  // Schedules `elements` of the transfer. Each of `reducers` combines them.
  void AddRange(const LocalTransfer& local, Range elements, std::span<const int> reducers);
  // These two return the call that combines what is packed. It has sources only on a reducer.
  KernelCall PackPartials(const LocalTransfer& local, Range elements,
                          std::span<const int> reducers);
  KernelCall PackSources(const LocalTransfer& local, Range elements, std::span<const int> reducers);
  // Gives `pack` a destination of `bytes` for each reducer, and returns the first.
  Address AddPack(int round, KernelCall pack, size_t bytes, std::span<const int> reducers);
  void AddCopy(int round, const KernelCall& whole, Address result, Range elements);

  size_t RegionOf(int round, int node, bool outgoing) const {
    return 1 + (((round * topology_->nodes()) + node) * 2) + (outgoing ? 1 : 0);
  }
  Address Reserve(size_t region, size_t bytes, bool may_overflow = false);
  // Fills `storage` with the addresses, or with those in the trailers, and returns that part.
  std::span<std::byte*> Resolve(const Addresses& addresses, std::span<std::byte*> storage,
                                bool trailer = false);

  const Work* work_ = nullptr;
  const plan::Topology* topology_ = nullptr;
  Options options_;
  std::array<std::vector<KernelCall>, kRounds> kernels_;
  std::vector<Region> regions_;  // The first is scratch space, and the others are the messages.
  std::vector<std::byte> arena_;
};

}  // namespace gradbus::engine::net
