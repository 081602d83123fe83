#include "daemon/engine/cuda/nccl/collective.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <utility>

namespace gradbus::engine::cuda {
namespace {

// Whether partial sums of `type` with that sum of squares could overflow when they are added. In
// float64 the squares overflow long before the sums do.
bool AreLarge(DataType type, double sum_of_squares) {
  constexpr double kLarge = plan::kLargePartial;
  return type == DataType::kFloat64 ? !std::isfinite(sum_of_squares)
                                    : sum_of_squares >= kLarge * kLarge;
}

}  // namespace

Collective::Collective(const Dependencies& dependencies, const GpuOperation& operation,
                       const TransferSet& set, Devices devices)
    : dependencies_(dependencies),
      operation_(operation),
      set_(set),
      devices_(std::move(devices)),
      backlog_(set.gpus.size()) {
  for (const int gpu : set.gpus) {
    participants_.push_back(
        {devices_[RegionOf(gpu)], gpu, RegionOf(gpu), set.InputRanks(operation.ranks, gpu)});
  }
  // In this order, the lowest rank's partial result wins among equal ones, as it does on the host.
  std::ranges::stable_sort(participants_, {}, [&](const Participant& participant) {
    return std::ranges::find(set.transfers[0].sources, participant.gpu);
  });

  const OpSpec& spec = set.spec;
  if (!IsReducing(spec.kind)) {
    Use(Method::kCopy);
  } else if (plan::NeedsEverySource(spec) || spec.reduction == Reduction::kAverage) {
    Use(Method::kGatherSources);
  } else {
    const bool adds = Adds(spec.reduction) && NcclCanAdd(plan::PartialType(spec));
    Use(adds ? Method::kAdd : Method::kGatherPartials);
  }
  for (const plan::SplitTransfer& split : set.transfers) {
    int region = 0;
    if (method_ == Method::kCopy) region = RegionOf(split.sources[0]);
    if (kind_ == OpKind::kReduceScatter) region = RegionOf(split.destinations[0]);
    backlog_[region].push_back({&split, split.transfer.range, region});
  }
}

Collective::~Collective() {
  for (const Participant& participant : participants_) {
    if (participant.running) participant.device->nccl_stream().Drain();
  }
}

int Collective::RegionOf(int gpu) const {
  return std::ranges::find(set_.gpus, gpu) - set_.gpus.begin();
}

bool Collective::SpansNodes() const { return std::ranges::count(devices_, nullptr) != 0; }

bool Collective::ChecksOverflow() const {
  return method_ == Method::kAdd && plan::PartialsMayOverflow(set_.spec);
}

void Collective::Use(Method method) {
  method_ = method;
  kind_ = OpKind::kAllGather;
  if (method == Method::kAdd) kind_ = set_.scatters ? OpKind::kReduceScatter : OpKind::kAllReduce;
  wire_type_ = method == Method::kCopy ? set_.spec.output_type : plan::PartialType(set_.spec);
  if (method != Method::kGatherSources) return;
  for (const plan::SplitTransfer& split : set_.transfers) {
    std::map<int, uint32_t> sources;  // By GPU.
    for (const int rank : split.transfer.sources.ranks)
      slots_ = std::max(slots_, ++sources[operation_.ranks.gpu_of[rank]]);
  }
}

bool Collective::Advance(OpStats& stats) {
  switch (state_) {
    case State::kWaiting:
      if (!ReserveGpus()) return false;
      PlanRound();
      for (Participant& participant : participants_) Pack(participant);
      packing_ = true;
      communicator_->Start(call_);
      state_ = State::kInNccl;
      return false;
    case State::kInNccl: {
      if (const auto& failure = communicator_->failure()) throw Error(*failure);
      // Reporting to the other nodes while NCCL runs costs no time.
      if (SpansNodes() && ChecksOverflow() && !PackHasFinished(stats)) return false;
      if (!communicator_->idle() || !PackHasFinished(stats)) return false;
      const std::optional<bool> may_overflow = MayOverflow();
      if (!may_overflow) return false;
      if (*may_overflow) {
        GatherSourcesInstead();
        EndRound();
        return false;
      }
      for (Participant& participant : participants_) Unpack(participant);
      state_ = State::kUnpacking;
      return false;
    }
    case State::kUnpacking:
      if (!KernelsHaveFinished(stats, /*read_inputs=*/false)) return false;
      EndRound();
      return std::ranges::all_of(backlog_, &std::deque<PackedRange>::empty);
  }
  return false;
}

void Collective::EndRound() {
  // Other collectives may use the GPUs between two rounds.
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
  reservation_->Release(static_cast<double>(call_.region_bytes) * devices_.size());
  state_ = State::kWaiting;
}

bool Collective::PackHasFinished(OpStats& stats) {
  if (!packing_) return true;
  if (!KernelsHaveFinished(pack_stats_, /*read_inputs=*/true)) return false;
  packing_ = false;
  const OpStats seen = std::exchange(pack_stats_, {});
  stats.nonfinite_ranks |= seen.nonfinite_ranks;
  large_partials_ = AreLarge(wire_type_, seen.sum_of_squares);
  if (SpansNodes() && ChecksOverflow())
    dependencies_.bootstrap->ReportOverflow(set_.gpus, large_partials_);
  return true;
}

std::optional<bool> Collective::MayOverflow() {
  if (!ChecksOverflow()) return false;
  return SpansNodes() ? dependencies_.bootstrap->TakeOverflow(set_.gpus) : large_partials_;
}

void Collective::GatherSourcesInstead() {
  Use(Method::kGatherSources);
  std::deque<PackedRange> all(round_.begin(), round_.end());
  for (std::deque<PackedRange>& backlog : backlog_) {
    all.insert(all.end(), backlog.begin(), backlog.end());
    backlog.clear();
  }
  backlog_[0] = std::move(all);
}

bool Collective::ReserveGpus() {
  const bool spans_nodes = SpansNodes();
  if (spans_nodes) communicator_ = dependencies_.bootstrap->CommunicatorFor(set_.gpus, devices_);
  if (spans_nodes && !communicator_) return false;
  if (communicator_) {
    if (const auto& failure = communicator_->failure()) {
      if (spans_nodes || !communicator_->ever_connected()) throw Error(*failure);
      // The communicator failed under another group, which is no reason to fail this one.
      reservation_.reset();
      communicator_.reset();
    }
  }
  if (!communicator_) communicator_ = dependencies_.communicators.Get(devices_);
  if (!communicator_->ever_connected()) return false;
  if (!reservation_)
    reservation_.emplace(dependencies_.scheduler, *communicator_, operation_.work->priority());
  return reservation_->TryAcquire();
}

void Collective::PlanRound() {
  const uint64_t regions = kind_ == OpKind::kAllReduce ? 1 : devices_.size();
  // A range that is cut at a multiple of this goes on at aligned addresses, whatever the types.
  constexpr uint64_t kGranule = 256;
  const uint64_t capacity = dependencies_.buffer_bytes / regions / slots_ / kGranule * kGranule;
  if (capacity == 0) {
    Throw(ErrorCode::kResourceExhausted,
          "NCCL's buffer of {} bytes is too small for so many ranks; raise gradbusd's --chunk-size",
          dependencies_.buffer_bytes);
  }
  const uint64_t size = SizeOf(wire_type_);
  round_.clear();
  call_ = {.kind = kind_, .type = wire_type_};
  for (std::deque<PackedRange>& backlog : backlog_) {
    uint64_t used = 0;
    while (!backlog.empty() && used < capacity) {
      Range& left = backlog.front().range.elements;
      PackedRange& packed = round_.emplace_back(backlog.front());
      packed.offset = used * slots_;
      packed.range.elements.end = left.begin += std::min(left.size(), (capacity - used) / size);
      packed.stride = ((packed.range.elements.size() * size) + kGranule - 1) / kGranule * kGranule;
      used += packed.stride;
      if (left.empty()) backlog.pop_front();
    }
    // NCCL takes regions of one size. What pads the shorter ones is never unpacked.
    call_.region_bytes = std::max(call_.region_bytes, used * slots_);
  }
  if (method_ == Method::kCopy && round_.front().region == round_.back().region) {
    call_.kind = OpKind::kBroadcast;
    call_.root = round_.front().region;
  }
}

CUdeviceptr Collective::Address(const Participant& participant, int region,
                                const PackedRange& packed) const {
  return participant.device->nccl_buffer() + (region * call_.region_bytes) + packed.offset;
}

void Collective::Pack(Participant& participant) {
  if (participant.device == nullptr) return;
  KernelStream& stream = participant.device->nccl_stream();
  participant.running = true;
  Arithmetic arithmetic = operation_.ArithmeticOf(plan::PartialSpec(set_.spec, wire_type_));
  arithmetic.makes_partials = true;
  stream.Begin(arithmetic);
  const bool gathers = method_ == Method::kGatherPartials || method_ == Method::kGatherSources;
  std::vector<CUdeviceptr> addresses;
  for (const PackedRange& packed : round_) {
    const plan::Transfer& transfer = packed.split->transfer;
    addresses.clear();
    const uint32_t sources =
        operation_.AppendAddresses(transfer.sources, packed.range, participant.gpu, addresses);
    if (sources == 0) continue;
    const CUdeviceptr to =
        Address(participant, gathers ? participant.region : packed.region, packed);
    const uint64_t count = packed.range.elements.size();
    const uint32_t first =
        operation_.FirstSourceIndex(transfer, participant.gpu, participant.input_ranks);
    if (method_ == Method::kGatherSources) {
      for (uint32_t slot = 0; slot < sources; ++slot) {
        const std::array pair = {addresses[slot], to + (slot * packed.stride)};
        stream.Add({count, {1, 0, 1}, pair, first + slot});
      }
    } else {
      addresses.push_back(to);
      stream.Add({count, {sources, 0, 1}, addresses, first, /*measured=*/ChecksOverflow()});
    }
  }
  stream.End();
}

// Appends the addresses of what NCCL has left of the range, in the order in which they are reduced.
void Collective::AppendResults(const Participant& participant, const PackedRange& packed,
                               std::vector<CUdeviceptr>& addresses) const {
  if (method_ == Method::kGatherSources) {
    std::vector<uint32_t> taken(devices_.size());  // By region.
    for (const int rank : packed.split->transfer.sources.ranks) {
      const int region = RegionOf(operation_.ranks.gpu_of[rank]);
      addresses.push_back(Address(participant, region, packed) + (taken[region]++ * packed.stride));
    }
  } else if (method_ == Method::kGatherPartials) {
    for (const Participant& from : participants_)
      addresses.push_back(Address(participant, from.region, packed));
  } else {
    addresses.push_back(Address(participant, packed.region, packed));
  }
}

void Collective::Unpack(Participant& participant) {
  if (participant.device == nullptr) return;
  KernelStream& stream = participant.device->nccl_stream();
  participant.running = true;
  stream.Begin(operation_.ArithmeticOf(plan::CombineSpec(set_.spec, wire_type_)));
  std::vector<CUdeviceptr> addresses;
  for (const PackedRange& packed : round_) {
    const plan::Transfer& transfer = packed.split->transfer;
    addresses.clear();
    AppendResults(participant, packed, addresses);
    const uint32_t sources = addresses.size();
    const uint32_t destinations =
        operation_.AppendAddresses(transfer.destinations, packed.range, participant.gpu, addresses);
    if (destinations == 0) continue;
    // Of the GPUs that get a result, only the first measures it.
    stream.Add({packed.range.elements.size(), CountsOf(transfer.stage, sources, destinations),
                addresses, 0,
                transfer.measured && packed.split->destinations[0] == participant.gpu});
  }
  stream.End();
}

// Takes the participants in order, so that the sum of squares does not depend on timing.
bool Collective::KernelsHaveFinished(OpStats& stats, bool read_inputs) {
  for (Participant& participant : participants_) {
    if (!participant.running) continue;
    const std::optional<KernelStats> seen = participant.device->nccl_stream().TryFinish();
    if (!seen) return false;
    participant.running = false;
    AddStats(*seen, *operation_.work,
             read_inputs ? participant.input_ranks : std::span<const int>(), stats);
  }
  return true;
}

}  // namespace gradbus::engine::cuda
