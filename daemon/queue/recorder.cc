#include "daemon/queue/recorder.h"

#include <algorithm>
#include <utility>

namespace gradbus::queue {

void Recorder::Open(OpKind kind, int world_size, Time now) {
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

void Recorder::Close(const OpSpec& spec, const OpStats& stats, Time now) {
  OpRecord& record = current();
  record.finished = now;
  record.nonfinite_ranks = stats.nonfinite_ranks;
  // Infinities are at home in a minimum, and a gather only spreads what a gradient did.
  const bool gradient = IsReducing(spec.kind) && Adds(spec.reduction);
  record.nonfinite_gradient = gradient && stats.nonfinite_ranks.any();
  if (record.nonfinite_gradient && !first_nonfinite_) {
    first_nonfinite_ = {record.number, stats.nonfinite_ranks, now};
  }
}

std::vector<OpRecord> Recorder::History() const {
  std::vector<OpRecord> history = records_;
  std::ranges::sort(history, {}, &OpRecord::number);
  return history;
}

}  // namespace gradbus::queue
