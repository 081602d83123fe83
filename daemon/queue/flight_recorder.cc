#include "daemon/queue/flight_recorder.h"

#include <algorithm>
#include <utility>

namespace gradbus::queue {

uint64_t FlightRecorder::Open(OpKind kind, std::span<const int> ranks, Time now) {
  if (++opened_ <= kCapacity) records_.emplace_back();
  OpRecord& record = (*this)[opened_];
  std::vector<Arrival> arrivals = std::move(record.arrivals);
  arrivals.clear();
  for (const int rank : ranks) arrivals.push_back({rank});
  record = {};
  record.number = opened_;
  record.kind = kind;
  record.opened = now;
  record.arrivals = std::move(arrivals);
  return opened_;
}

void FlightRecorder::Close(uint64_t number, const OpSpec& spec, Time now) {
  OpRecord& record = (*this)[number];
  record.finished = now;
  // Only sums count as gradients. An infinity is normal in a minimum, and a gather only copies.
  const bool gradient = IsReducing(spec.kind) && Adds(spec.reduction);
  record.nonfinite_gradient = gradient && !record.nonfinite_ranks.empty();
  if (record.nonfinite_gradient && !first_nonfinite_)
    first_nonfinite_ = {record.number, record.nonfinite_ranks, now};
}

std::vector<OpRecord> FlightRecorder::History() const {
  std::vector<OpRecord> history(records_.begin(), records_.end());
  std::ranges::sort(history, {}, &OpRecord::number);
  for (OpRecord& record : history) record.gpu.spans = {};
  const auto unfinished = std::ranges::find(history, kNever, &OpRecord::finished);
  if (unfinished != history.end()) history.erase(unfinished + 1, history.end());
  return history;
}

}  // namespace gradbus::queue
