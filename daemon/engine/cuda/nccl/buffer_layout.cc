#include "daemon/engine/cuda/nccl/buffer_layout.h"

#include <algorithm>
#include <map>
#include <set>

namespace gradbus::engine::cuda {

BufferLayout::BufferLayout(const OpSpec& spec, const TransferSet& set, const RankGpus& ranks,
                           uint64_t block_bytes)
    : spec_(spec), set_(set), ranks_(ranks), block_bytes_(block_bytes), backlog_(set.gpus.size()) {
  if (!IsReducing(spec.kind)) {
    Use(Method::kCopy);
  } else if (plan::NeedsEverySource(spec) || spec.reduction == Reduction::kAverage) {
    Use(Method::kGatherSources);
  } else {
    const bool adds = Adds(spec.reduction) && NcclCanAdd(plan::PartialType(spec));
    Use(adds ? Method::kAdd : Method::kGatherPartials);
  }
  for (const plan::Transfer& transfer : set.transfers) {
    int region = 0;
    if (method_ == Method::kCopy) region = RegionOfRank(*transfer.sources.ranks.begin());
    if (kind_ == OpKind::kReduceScatter)
      region = RegionOfRank(*transfer.destinations.ranks.begin());
    backlog_[region].push_back({&transfer, transfer.range, region});
  }
  if (method_ != Method::kGatherPartials) return;
  // In this order, the lowest rank's partial result wins among equal ones, as it does on the host.
  for (const int clique : plan::LocationsOf(set.transfers[0].sources.ranks, ranks.clique_of))
    regions_by_rank_.push_back(std::ranges::lower_bound(set.cliques, clique) - set.cliques.begin());
}

int BufferLayout::RegionOfRank(int rank) const {
  return std::ranges::lower_bound(set_.cliques, ranks_.clique_of[rank]) - set_.cliques.begin();
}

void BufferLayout::Use(Method method) {
  method_ = method;
  kind_ = OpKind::kAllGather;
  if (method == Method::kAdd) kind_ = set_.scatters ? OpKind::kReduceScatter : OpKind::kAllReduce;
  wire_type_ = method == Method::kCopy ? spec_.output_type : plan::PartialType(spec_);
  if (method != Method::kGatherSources) return;
  for (std::set<plan::Ranks> seen; const plan::Transfer& transfer : set_.transfers) {
    if (!seen.insert(transfer.sources.ranks).second) continue;
    if (transfer.sources.ranks.count > kMaxKernelSources) {
      Throw(ErrorCode::kUnsupported,
            "on GPUs, a floating-point product, an average of integers and a sum that is about to "
            "overflow take at most {} ranks; use host memory, or smaller groups",
            kMaxKernelSources);
    }
    std::map<int, uint32_t> sources;  // By clique.
    for (const int rank : transfer.sources.ranks)
      slots_ = std::max(slots_, ++sources[ranks_.clique_of[rank]]);
  }
}

bool BufferLayout::empty() const {
  return std::ranges::all_of(backlog_, &std::deque<PackedRange>::empty);
}

void BufferLayout::GatherSourcesOf(std::span<const PackedRange> ranges) {
  Use(Method::kGatherSources);
  backlog_[0].assign(ranges.begin(), ranges.end());
}

BufferLayout::Round BufferLayout::TakeRound() {
  const uint64_t regions = kind_ == OpKind::kAllReduce ? 1 : backlog_.size();
  const uint64_t capacity = block_bytes_ / regions / slots_ / kGranule * kGranule;
  if (capacity == 0) {
    Throw(
        ErrorCode::kResourceExhausted,
        "NCCL's blocks of {} bytes are too small for so many ranks; raise gradbusd's --chunk-size",
        block_bytes_);
  }
  const uint64_t size = SizeOf(wire_type_);
  Round round;
  round.call.kind = kind_;
  round.call.type = wire_type_;
  for (std::deque<PackedRange>& backlog : backlog_) {
    uint64_t used = 0;
    while (!backlog.empty() && used < capacity) {
      Range& left = backlog.front().range.elements;
      PackedRange& packed = round.ranges.emplace_back(backlog.front());
      packed.offset = used * slots_;
      packed.range.elements.end = left.begin += std::min(left.size(), (capacity - used) / size);
      packed.stride = RoundUpToGranule(packed.range.elements.size() * size);
      used += packed.stride;
      if (left.empty()) backlog.pop_front();
    }
    // NCCL takes regions of one size. What pads the shorter ones is never unpacked.
    round.call.region_bytes = std::max(round.call.region_bytes, used * slots_);
  }
  round.block_bytes = regions * round.call.region_bytes;
  if (method_ == Method::kCopy && round.ranges.front().region == round.ranges.back().region) {
    round.call.kind = OpKind::kBroadcast;
    round.call.root = round.ranges.front().region;
  }
  return round;
}

uint64_t BufferLayout::PackingOffset(const Round& round, const PackedRange& packed,
                                     int region) const {
  const bool gathers = method_ == Method::kGatherPartials || method_ == Method::kGatherSources;
  return round.OffsetOf(gathers ? region : packed.region, packed);
}

std::vector<uint64_t> BufferLayout::ResultOffsets(const Round& round,
                                                  const PackedRange& packed) const {
  std::vector<uint64_t> offsets;
  if (method_ == Method::kGatherSources) {
    std::vector<uint32_t> taken(backlog_.size());  // By region.
    for (const int rank : packed.transfer->sources.ranks) {
      const int region = RegionOfRank(rank);
      offsets.push_back(round.OffsetOf(region, packed) + (taken[region]++ * packed.stride));
    }
  } else if (method_ == Method::kGatherPartials) {
    for (const int region : regions_by_rank_) offsets.push_back(round.OffsetOf(region, packed));
  } else {
    offsets.push_back(round.OffsetOf(packed.region, packed));
  }
  return offsets;
}

}  // namespace gradbus::engine::cuda
