#include "daemon/engine/cuda/exchange.h"

#include <algorithm>
#include <utility>

namespace gradbus::engine::cuda {
namespace {

// Appends the addresses of element `first` at those places that are on `gpu`.
uint32_t AppendAddresses(const std::vector<Place>& places, int gpu, uint64_t first, DataType type,
                         std::vector<CUdeviceptr>& addresses) {
  const size_t before = addresses.size();
  for (const Place& place : places) {
    if (place.gpu == gpu) addresses.push_back(place.address + (first * SizeOf(type)));
  }
  return addresses.size() - before;
}

}  // namespace

Exchange::Exchange(Switchboard& board, FarSide* far, Devices regions, uint64_t memory_bytes,
                   const Leg& leg, const plan::Claim& claim)
    : board_(board),
      far_(far),
      memory_bytes_(memory_bytes),
      leg_(leg),
      claim_(claim),
      reduces_(leg.role != Role::kCopy),
      wire_type_(reduces_ ? leg.arithmetic.reduce_type : leg.arithmetic.output_type),
      gathers_partials_(reduces_ && !(Adds(leg.arithmetic.reduction) && NcclCanAdd(wire_type_))),
      devices_(std::move(regions)),
      backlog_(leg.gpus.size()) {
  for (const int gpu : leg.gpus) {
    stations_.push_back({devices_[RegionOf(gpu)], gpu, RegionOf(gpu), leg.SourceRanks(gpu)});
  }
  // Among equal partial results, that of the lowest rank then wins.
  const std::vector<Place>& sources = leg.moves[0].sources;
  std::ranges::stable_sort(stations_, {}, [&](const Station& station) {
    return std::ranges::find(sources, station.gpu, &Place::gpu);
  });

  if (!reduces_ || gathers_partials_) {
    kind_ = OpKind::kAllGather;
  } else if (leg.scatters) {
    kind_ = OpKind::kReduceScatter;
  }
  for (const Move& move : leg.moves) {
    int region = 0;
    if (!reduces_) region = RegionOf(move.sources[0].gpu);
    if (kind_ == OpKind::kReduceScatter) region = RegionOf(move.destinations[0].gpu);
    backlog_[region].push_back({&move, {0, move.count}, region});
  }
}

Exchange::~Exchange() {
  for (const Station& station : stations_) {
    if (station.running) station.device->exchange_launcher().Drain();
  }
}

int Exchange::RegionOf(int gpu) const {
  return std::ranges::find(leg_.gpus, gpu) - leg_.gpus.begin();
}

bool Exchange::Advance(OpStats& stats) {
  switch (phase_) {
    case Phase::kWaiting:
      if (!TakeTurn()) return false;
      PlanRound();
      for (Station& station : stations_) Pack(station);
      communicator_->Start(collective_);
      phase_ = Phase::kCrossing;
      return false;
    case Phase::kCrossing:
      if (const auto& failure = communicator_->failure()) throw Error(*failure);
      if (!communicator_->idle() || !KernelsHaveFinished(stats, /*blame=*/true)) return false;
      for (Station& station : stations_) Unpack(station);
      phase_ = Phase::kUnpacking;
      return false;
    case Phase::kUnpacking:
      if (!KernelsHaveFinished(stats, /*blame=*/false)) return false;
      // Others get a turn between two rounds.
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
      turn_->Pass(static_cast<double>(collective_.region_bytes) * devices_.size());
      phase_ = Phase::kWaiting;
      return std::ranges::all_of(backlog_, &std::deque<Load>::empty);
  }
  return false;
}

bool Exchange::TakeTurn() {
  const bool spans_nodes = std::ranges::count(devices_, nullptr) != 0;
  if (spans_nodes) communicator_ = far_->CommunicatorFor(leg_.gpus, devices_);
  if (spans_nodes && !communicator_) return false;
  if (communicator_) {
    if (const auto& failure = communicator_->failure()) {
      if (spans_nodes || !communicator_->ever_connected()) throw Error(*failure);
      // It failed under another group, which is no reason to fail this one.
      turn_.reset();
      communicator_.reset();
    }
  }
  if (!communicator_) communicator_ = board_.CommunicatorFor(devices_);
  if (!communicator_->ever_connected()) return false;
  if (!turn_) turn_.emplace(board_, *communicator_, claim_);
  return turn_->Take();
}

void Exchange::PlanRound() {
  const uint64_t regions = kind_ == OpKind::kAllReduce ? 1 : devices_.size();
  // A load that is cut then goes on at aligned addresses, whatever the types.
  constexpr uint64_t kGranule = 256;
  const uint64_t capacity = memory_bytes_ / regions / kGranule * kGranule;
  const uint64_t size = SizeOf(wire_type_);
  round_.clear();
  collective_ = {.kind = kind_, .type = wire_type_};
  for (std::deque<Load>& backlog : backlog_) {
    uint64_t used = 0;
    while (!backlog.empty() && used < capacity) {
      Range& left = backlog.front().elements;
      Load& load = round_.emplace_back(backlog.front());
      load.offset = used;
      load.elements.end = left.begin += std::min(left.size(), (capacity - used) / size);
      used += ((load.elements.size() * size) + kGranule - 1) / kGranule * kGranule;
      if (left.empty()) backlog.pop_front();
    }
    // NCCL takes regions of one size. What pads the shorter ones is never unpacked.
    collective_.region_bytes = std::max(collective_.region_bytes, used);
  }
  if (!reduces_ && round_.front().region == round_.back().region) {
    collective_.kind = OpKind::kBroadcast;
    collective_.root = round_.front().region;
  }
}

CUdeviceptr Exchange::Address(const Station& station, int region, const Load& load) const {
  return station.device->exchange_memory() + (region * collective_.region_bytes) + load.offset;
}

void Exchange::Pack(Station& station) {
  if (station.device == nullptr) return;
  Arithmetic packing = leg_.arithmetic;
  packing.output_type = wire_type_;
  packing.factor = 1;
  packing.divisor = 1;
  Launcher& launcher = station.device->exchange_launcher();
  station.running = true;
  launcher.Begin(packing);
  std::vector<CUdeviceptr> addresses;
  for (const Load& load : round_) {
    addresses.clear();
    const uint32_t sources = AppendAddresses(load.move->sources, station.gpu, load.elements.begin,
                                             packing.input_type, addresses);
    if (sources == 0) continue;
    addresses.push_back(Address(station, gathers_partials_ ? station.region : load.region, load));
    const int rank = std::ranges::find(load.move->sources, station.gpu, &Place::gpu)->rank;
    launcher.Add(
        {load.elements.size(), {sources, 0, 1}, addresses, PlaceOf(rank, station.source_ranks)});
  }
  launcher.End();
}

void Exchange::Unpack(Station& station) {
  if (station.device == nullptr) return;
  Arithmetic unpacking = leg_.arithmetic;
  unpacking.input_type = unpacking.reduce_type = wire_type_;
  unpacking.verbatim = !reduces_;
  Launcher& launcher = station.device->exchange_launcher();
  station.running = true;
  launcher.Begin(unpacking);
  std::vector<CUdeviceptr> addresses;
  for (const Load& load : round_) {
    addresses.clear();
    if (gathers_partials_) {
      for (const Station& from : stations_)
        addresses.push_back(Address(station, from.region, load));
    } else {
      addresses.push_back(Address(station, load.region, load));
    }
    const uint32_t sources = addresses.size();
    const uint32_t destinations =
        AppendAddresses(load.move->destinations, station.gpu, load.elements.begin,
                        unpacking.output_type, addresses);
    if (destinations == 0) continue;
    // Of the GPUs that get a result, one measures it.
    launcher.Add({load.elements.size(), leg_.FanOf(sources, destinations), addresses, 0,
                  load.move->measured && load.move->destinations[0].gpu == station.gpu});
  }
  launcher.End();
}

// Takes the stations in order, so that the sum of squares does not depend on timing.
bool Exchange::KernelsHaveFinished(OpStats& stats, bool blame) {
  for (Station& station : stations_) {
    if (!station.running) continue;
    const std::optional<Tally> tally = station.device->exchange_launcher().TryFinish();
    if (!tally) return false;
    station.running = false;
    Count(*tally, std::span(station.source_ranks).first(blame ? station.source_ranks.size() : 0),
          stats);
  }
  return true;
}

}  // namespace gradbus::engine::cuda
