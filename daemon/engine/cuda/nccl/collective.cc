#include "daemon/engine/cuda/nccl/collective.h"

#include <algorithm>
#include <utility>

namespace gradbus::engine::cuda {

Collective::Collective(const Dependencies& dependencies, const GpuOperation& operation,
                       const TransferSet& set, Devices devices)
    : dependencies_(dependencies),
      operation_(operation),
      set_(set),
      reduces_(IsReducing(set.spec.kind)),
      wire_type_(reduces_ ? set.spec.reduce_type : set.spec.output_type),
      gathers_partials_(reduces_ && !(Adds(set.spec.reduction) && NcclCanAdd(wire_type_))),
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

  if (!reduces_ || gathers_partials_) {
    kind_ = OpKind::kAllGather;
  } else if (set.scatters) {
    kind_ = OpKind::kReduceScatter;
  }
  for (const plan::SplitTransfer& split : set.transfers) {
    int region = 0;
    if (!reduces_) region = RegionOf(split.sources[0]);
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

bool Collective::Advance(OpStats& stats) {
  switch (state_) {
    case State::kWaiting:
      if (!ReserveGpus()) return false;
      PlanRound();
      for (Participant& participant : participants_) Pack(participant);
      communicator_->Start(call_);
      state_ = State::kInNccl;
      return false;
    case State::kInNccl:
      if (const auto& failure = communicator_->failure()) throw Error(*failure);
      if (!communicator_->idle() || !KernelsHaveFinished(stats, /*read_inputs=*/true)) return false;
      for (Participant& participant : participants_) Unpack(participant);
      state_ = State::kUnpacking;
      return false;
    case State::kUnpacking:
      if (!KernelsHaveFinished(stats, /*read_inputs=*/false)) return false;
      // Other collectives may use the GPUs between two rounds.
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
      reservation_->Release(static_cast<double>(call_.region_bytes) * devices_.size());
      state_ = State::kWaiting;
      return std::ranges::all_of(backlog_, &std::deque<PackedRange>::empty);
  }
  return false;
}

bool Collective::ReserveGpus() {
  const bool spans_nodes = std::ranges::count(devices_, nullptr) != 0;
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
  const uint64_t capacity = dependencies_.buffer_bytes / regions / kGranule * kGranule;
  const uint64_t size = SizeOf(wire_type_);
  round_.clear();
  call_ = {.kind = kind_, .type = wire_type_};
  for (std::deque<PackedRange>& backlog : backlog_) {
    uint64_t used = 0;
    while (!backlog.empty() && used < capacity) {
      Range& left = backlog.front().range.elements;
      PackedRange& packed = round_.emplace_back(backlog.front());
      packed.offset = used;
      packed.range.elements.end = left.begin += std::min(left.size(), (capacity - used) / size);
      used += ((packed.range.elements.size() * size) + kGranule - 1) / kGranule * kGranule;
      if (left.empty()) backlog.pop_front();
    }
    // NCCL takes regions of one size. What pads the shorter ones is never unpacked.
    call_.region_bytes = std::max(call_.region_bytes, used);
  }
  if (!reduces_ && round_.front().region == round_.back().region) {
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
  stream.Begin(operation_.ArithmeticOf(plan::PartialSpec(set_.spec, wire_type_)));
  std::vector<CUdeviceptr> addresses;
  for (const PackedRange& packed : round_) {
    const plan::Transfer& transfer = packed.split->transfer;
    addresses.clear();
    const uint32_t sources =
        operation_.AppendAddresses(transfer.sources, packed.range, participant.gpu, addresses);
    if (sources == 0) continue;
    addresses.push_back(
        Address(participant, gathers_partials_ ? participant.region : packed.region, packed));
    stream.Add({packed.range.elements.size(),
                {sources, 0, 1},
                addresses,
                operation_.FirstSourceIndex(transfer, participant.gpu, participant.input_ranks)});
  }
  stream.End();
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
    if (gathers_partials_) {
      for (const Participant& from : participants_)
        addresses.push_back(Address(participant, from.region, packed));
    } else {
      addresses.push_back(Address(participant, packed.region, packed));
    }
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
    AddStats(*seen, read_inputs ? participant.input_ranks : std::span<const int>(), stats);
  }
  return true;
}

}  // namespace gradbus::engine::cuda
