#include "daemon/queue/flight_recorder.h"

#include <algorithm>
#include <utility>

namespace gradbus::queue {

void FlightRecorder::Open(OpKind kind, int world_size, Time now) {
  if (++opened_ <= kCapacity) records_.emplace_back();
  OpRecord& record = current();
  std::vector<Time> arrivals = std::move(record.arrivals);
  arrivals.assign(world_size, kNever);
  record = {};
  record.number = opened_;
  record.kind = kind;
  record.opened = now;
  record.arrivals = std::move(arrivals);
}

void FlightRecorder::Close(const OpSpec& spec, const OpStats& stats, Time now) {
  OpRecord& record = current();
  record.finished = now;
  record.nonfinite_ranks = stats.nonfinite_ranks;
  // Only sums count as gradients. An infinity is normal in a minimum, and a gather only copies.
  const bool gradient = IsReducing(spec.kind) && Adds(spec.reduction);
  record.nonfinite_gradient = gradient && stats.nonfinite_ranks.any();
  if (record.nonfinite_gradient && !first_nonfinite_) {
    first_nonfinite_ = {record.number, stats.nonfinite_ranks, now};
  }
}

std::vector<OpRecord> FlightRecorder::History() const {
  std::vector<OpRecord> history = records_;
  std::ranges::sort(history, {}, &OpRecord::number);
  return history;
}

}  // namespace gradbus::queue
