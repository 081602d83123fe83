#include "client/gpu/stream_events.h"

#include <algorithm>

namespace gradbus::client {

void StreamEvents::Record(CUstream stream, uint64_t sequence) {
  if (spare_.empty()) {
    CUevent event = nullptr;
    cu_.Check(cu_.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create an event");
    spare_.push_back(event);
  }
  cu_.Check(cu_.cuEventRecord(spare_.back(), stream), "record an event");
  marks_[stream].push_back({sequence, spare_.back()});
  spare_.pop_back();
}

// Only the latest such mark of each stream is awaited, since a stream runs in order.
void StreamEvents::Await(CUstream waiter, uint64_t sequence) const {
  for (const auto& [stream, marks] : marks_) {
    const auto after = std::ranges::upper_bound(marks, sequence, {}, &Mark::sequence);
    if (after == marks.begin()) continue;
    cu_.Check(cu_.cuStreamWaitEvent(waiter, std::prev(after)->event, 0), "make the stream wait");
  }
}

template <class Predicate>
void StreamEvents::ForgetWhile(Predicate over) {
  for (auto& [stream, marks] : marks_) {
    for (; !marks.empty() && over(marks.front()); marks.pop_front()) {
      spare_.push_back(marks.front().event);
    }
  }
  std::erase_if(marks_, [](const auto& entry) { return entry.second.empty(); });
}

void StreamEvents::ForgetThrough(uint64_t sequence) {
  ForgetWhile([sequence](const Mark& mark) { return mark.sequence <= sequence; });
}

void StreamEvents::ForgetReached() {
  const gpu::RelaxedCaptureScope relaxed(cu_);
  ForgetWhile([this](const Mark& mark) { return cu_.cuEventQuery(mark.event) == CUDA_SUCCESS; });
}

void StreamEvents::MoveTo(std::vector<CUevent>& events) {
  ForgetThrough(UINT64_MAX);
  events.insert(events.end(), spare_.begin(), spare_.end());
  spare_.clear();
}

}  // namespace gradbus::client
