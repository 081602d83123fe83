#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "daemon/engine/cuda/multi_gpu_plan.h"
#include "daemon/engine/cuda/nccl/communicator.h"

namespace gradbus::engine::cuda {

// Chooses the NCCL call for a transfer set, and cuts the set into rounds that each fit in a block
// of the NCCL buffer. Every node finds the same. A block has one region for each clique, except in
// an all-reduce.
//
// NCCL adds what it can. For other reductions and for 16-bit integers it gathers the cliques'
// partial results instead. For floating-point products and averages of integers it gathers every
// source, so that the result is that of one GPU.
class BufferLayout {
 public:
  enum class Method : uint8_t { kCopy, kAdd, kGatherPartials, kGatherSources };

  // A range of one transfer, and its place in a block.
  struct PackedRange {
    const plan::Transfer* transfer = nullptr;
    plan::TensorRange range;
    int region = 0;
    uint64_t offset = 0;  // In the region.
    uint64_t stride = 0;  // From one source to the next, where a clique packs each by itself.
  };
  struct Round {
    uint64_t OffsetOf(int region, const PackedRange& packed) const {
      return (region * call.region_bytes) + packed.offset;
    }

    std::vector<PackedRange> ranges;
    NcclCall call;
    uint64_t block_bytes = 0;
  };

  // Borrows `set` and `ranks`.
  BufferLayout(const OpSpec& spec, const TransferSet& set, const RankGpus& ranks,
               uint64_t block_bytes);

  Method method() const { return method_; }
  DataType wire_type() const { return wire_type_; }
  bool empty() const;
  // Throws if a block is too small for so many ranks.
  Round TakeRound();
  // Makes ranges of earlier rounds the rest of the set, whose sources are then gathered.
  void GatherSourcesOf(std::span<const PackedRange> ranges);

  // Returns where a clique packs a range, or the first of its sources.
  uint64_t PackingOffset(const Round& round, const PackedRange& packed, int region) const;
  // Returns where NCCL leaves a range's values, in the order in which they are to be reduced.
  std::vector<uint64_t> ResultOffsets(const Round& round, const PackedRange& packed) const;

 private:
  int RegionOfRank(int rank) const;
  void Use(Method method);

  const OpSpec spec_;
  const TransferSet& set_;
  const RankGpus& ranks_;
  const uint64_t block_bytes_;
  Method method_ = Method::kAdd;
  OpKind kind_ = OpKind::kAllReduce;
  DataType wire_type_ = DataType::kFloat32;
  uint32_t slots_ = 1;                            // The most copies of a range that a clique packs.
  std::vector<int> regions_by_rank_;              // In the order of their lowest sources.
  std::vector<std::deque<PackedRange>> backlog_;  // By region.
};

}  // namespace gradbus::engine::cuda
