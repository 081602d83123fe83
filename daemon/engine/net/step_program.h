#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "base/operation.h"

namespace gradbus::engine::net {

// What this node computes, sends and receives for one step on host memory. It is a few rounds. Each
// runs some kernels, and then exchanges at most one message with each of some other nodes. The
// messages lie in an arena, so the network never touches a rank's memory.
//
// A partial sum can overflow although the result fits. If any of a message's is not finite, the
// message grows a trailer, which has those sums again in the same order, scaled down.
class StepProgram {
 public:
  static constexpr int kMaxRounds = 32;
  // Stands for all the nodes that get the same message.
  static constexpr int kDependents = -1;

  // Part of the arena: a message, or the scratch space.
  struct Region {
    size_t capacity() const { return size * (1 + growth); }

    size_t start = 0;
    size_t size = 0;
    size_t growth = 0;        // The room for a trailer, as a multiple of the size.
    bool overflowed = false;  // The trailer is in use.
  };
  // An address in a rank's memory or, if `memory` is null, in a region.
  struct Address {
    std::byte* memory = nullptr;
    int local_index = 0;  // Of that rank.
    Region* region = nullptr;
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
    // These six are as in KernelArgs. Regions come first among the destinations, and stay cached.
    bool accumulates = false;
    bool bypass_cache = false;
    bool makes_partials = false;
    uint32_t terms = 0;
    bool saturates = false;
    bool portable_stats = false;
    // Whether the partial sums that it reads, and those that it makes, may have trailers.
    bool reads_trailers = false;
    bool writes_trailers = false;
  };

  // A program is Clear(), then any of the next five, then Finish().
  void Clear();
  Region& scratch() { return scratch_; }
  Region& MessageTo(int round, int node) { return RoundAt(round).outgoing[node]; }
  Region& MessageFrom(int round, int node) { return RoundAt(round).incoming[node]; }
  // Adds room at the end of a region. `growth` is that of their trailer, or 0.
  static Address Reserve(Region& region, size_t bytes, size_t growth = 0);
  void Add(int round, KernelCall call) { RoundAt(round).kernels.push_back(std::move(call)); }
  void Finish();

  int rounds() const { return static_cast<int>(rounds_.size()); }
  bool HasKernels(int round) const { return !rounds_[round].kernels.empty(); }
  double TrafficOf(int round) const;
  // Runs a round's kernels on the calling thread. The round before must have received its messages.
  void Run(int round, OpStats& stats);
  // These list the messages that follow a round's kernels, by node.
  const std::map<int, Region>& outgoing(int round) const { return rounds_[round].outgoing; }
  const std::map<int, Region>& incoming(int round) const { return rounds_[round].incoming; }
  // These return an outgoing message, and the room for an incoming one.
  std::span<std::byte> BytesOf(const Region& region) {
    return {arena_.data() + region.start, region.overflowed ? region.capacity() : region.size};
  }
  std::span<std::byte> RoomOf(const Region& region) {
    return {arena_.data() + region.start, region.capacity()};
  }

 private:
  struct Round {
    std::vector<KernelCall> kernels;
    std::map<int, Region> outgoing;
    std::map<int, Region> incoming;
  };

  Round& RoundAt(int round);
  // Fills `storage` with the addresses, or with those in the trailers, and returns it.
  std::span<std::byte*> Resolve(const Addresses& addresses, std::vector<std::byte*>& storage,
                                bool trailer = false);

  std::vector<Round> rounds_;
  Region scratch_;
  std::vector<std::byte> arena_;
  std::vector<std::byte*> sources_;
  std::vector<std::byte*> scaled_sources_;
  std::vector<std::byte*> destinations_;
};

// Returns the type in which a reduction's sums are added, which is that of their trailers.
inline DataType SumType(const OpSpec& spec) {
  return spec.reduce_type == DataType::kFloat64 ? DataType::kFloat64 : DataType::kFloat32;
}

}  // namespace gradbus::engine::net
