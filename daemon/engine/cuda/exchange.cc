#include "daemon/engine/cuda/exchange.h"

#include <algorithm>
#include <utility>

namespace gradbus::engine::cuda {
namespace {

bool AllOnOneGpu(const std::vector<Place>& places) {
  return std::ranges::all_of(places,
                             [&](const Place& place) { return place.device == places[0].device; });
}

// Appends the addresses of element `first` at those places that are on `device`.
uint32_t AppendAddresses(const std::vector<Place>& places, const Device* device, uint64_t first,
                         DataType type, std::vector<CUdeviceptr>& addresses) {
  const size_t before = addresses.size();
  for (const Place& place : places) {
    if (place.device == device) addresses.push_back(place.address + (first * SizeOf(type)));
  }
  return addresses.size() - before;
}

}  // namespace

Exchange::Exchange(Switchboard& board, uint64_t memory_bytes, const Arithmetic& arithmetic,
                   bool reduces, std::vector<Move> moves)
    : board_(board),
      memory_bytes_(memory_bytes),
      arithmetic_(arithmetic),
      reduces_(reduces),
      wire_type_(reduces ? arithmetic.reduce_type : arithmetic.output_type),
      gathers_partials_(reduces && !(Adds(arithmetic.reduction) && NcclCanAdd(wire_type_))),
      moves_(std::move(moves)) {
  FindStations();
  if (!reduces_ || gathers_partials_) {
    kind_ = OpKind::kAllGather;
  } else if (std::ranges::all_of(moves_, AllOnOneGpu, &Move::destinations)) {
    kind_ = OpKind::kReduceScatter;
  }
  backlog_.resize(devices_.size());
  for (const Move& move : moves_) {
    int region = 0;
    if (!reduces_) region = RegionOf(move.sources[0].device);
    if (kind_ == OpKind::kReduceScatter) region = RegionOf(move.destinations[0].device);
    backlog_[region].push_back({&move, {0, move.count}, region});
  }
}

Exchange::~Exchange() {
  for (const Station& station : stations_) {
    if (station.running) station.device->exchange_launcher().Drain();
  }
}

void Exchange::FindStations() {
  const auto station_of = [&](const Place& place) -> Station& {
    const auto found = std::ranges::find(stations_, place.device, &Station::device);
    if (found != stations_.end()) return *found;
    devices_.push_back(place.device);
    return stations_.emplace_back(place.device);
  };
  for (const Move& move : moves_) {
    for (const Place& source : move.sources) {
      std::vector<int>& ranks = station_of(source).source_ranks;
      const auto next = std::ranges::lower_bound(ranks, source.rank);
      if (next == ranks.end() || *next != source.rank) ranks.insert(next, source.rank);
    }
    for (const Place& destination : move.destinations) station_of(destination);
  }
  std::ranges::sort(devices_, {}, [](const Device* device) { return device->context().ordinal; });
  for (Station& station : stations_) station.region = RegionOf(station.device);
}

int Exchange::RegionOf(const Device* device) const {
  return std::ranges::find(devices_, device) - devices_.begin();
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
      turn_.reset();
      phase_ = Phase::kWaiting;
      return std::ranges::all_of(backlog_, &std::deque<Load>::empty);
  }
  return false;
}

bool Exchange::TakeTurn() {
  if (communicator_) {
    if (const auto& failure = communicator_->failure()) {
      if (!communicator_->ever_connected()) throw Error(*failure);
      // It failed under another group, which is no reason to fail this one.
      turn_.reset();
      communicator_.reset();
    }
  }
  if (!communicator_) communicator_ = board_.CommunicatorFor(devices_);
  if (!communicator_->ever_connected()) return false;
  if (!turn_) turn_.emplace(board_, *communicator_);
  return turn_->HasCome();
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
  Arithmetic packing = arithmetic_;
  packing.output_type = wire_type_;
  packing.factor = 1;
  packing.divisor = 1;
  Launcher& launcher = station.device->exchange_launcher();
  station.running = true;
  launcher.Begin(packing);
  std::vector<CUdeviceptr> addresses;
  for (const Load& load : round_) {
    addresses.clear();
    const uint32_t sources = AppendAddresses(load.move->sources, station.device,
                                             load.elements.begin, packing.input_type, addresses);
    if (sources == 0) continue;
    addresses.push_back(Address(station, gathers_partials_ ? station.region : load.region, load));
    const int rank = std::ranges::find(load.move->sources, station.device, &Place::device)->rank;
    const auto first = std::ranges::find(station.source_ranks, rank) - station.source_ranks.begin();
    launcher.Add({load.elements.size(), {sources, 0, 1}, addresses, static_cast<uint32_t>(first)});
  }
  launcher.End();
}

void Exchange::Unpack(Station& station) {
  Arithmetic unpacking = arithmetic_;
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
    Fan fan = {.sources = static_cast<uint32_t>(addresses.size())};
    fan.destinations = AppendAddresses(load.move->destinations, station.device, load.elements.begin,
                                       unpacking.output_type, addresses);
    if (fan.destinations == 0) continue;
    // Of the GPUs that get a result, one measures it.
    launcher.Add({load.elements.size(), fan, addresses, 0,
                  load.move->destinations[0].device == station.device});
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
    stats.sum_of_squares += tally->sum_of_squares;
    stats.nonfinite_count += tally->nonfinite_count;
    const std::vector<int>& ranks = station.source_ranks;
    for (uint32_t source = 0; blame && source < ranks.size(); ++source) {
      if (tally->Blames(source)) stats.nonfinite_ranks.set(ranks[source]);
    }
  }
  return true;
}

}  // namespace gradbus::engine::cuda
