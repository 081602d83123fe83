#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <string>
#include <utility>
#include <vector>

#include "daemon/control/caller.h"
#include "daemon/queue/queue.h"

namespace gradbus {

// Keeps the queue's events for those who trace, until they fetch them. Only the event loop calls
// it.
class Tracer {
 public:
  struct Event {
    uint64_t job = 0;
    std::string job_name;
    std::string group;
    uint32_t generation = 0;
    queue::OpRecord operation;  // Of a failure, only `opened` is set.
    std::string error;
    int world_size = 0;
  };
  struct Batch {
    std::vector<Event> events;
    uint64_t dropped = 0;
    size_t bytes = 0;
  };
  struct Trace {
    control::Caller caller;
    std::string job;
    Batch batch;
  };

  // Each trace costs every operation that it sees a copy.
  static constexpr int kMaxTracesEach = 4;

  // Returns null if the caller has too many.
  Trace* Open(const control::Caller& caller, std::string job) {
    if (std::ranges::count(traces_, caller, &Trace::caller) >= kMaxTracesEach) return nullptr;
    return &traces_.emplace_back(caller, std::move(job));
  }

  void Close(const Trace* trace) {
    traces_.remove_if([trace](const Trace& each) { return &each == trace; });
  }

  void Record(const queue::Queue::Event& event) {
    for (Trace& trace : traces_) {
      if (trace.caller.Sees(event.tenant.user) &&
          queue::Selects(trace.job, event.tenant.job, event.job_name)) {
        Keep(event, trace.batch);
      }
    }
  }

 private:
  static constexpr size_t kMaxBatchBytes = size_t{16} << 20;

  static void Keep(const queue::Queue::Event& event, Batch& batch) {
    if (batch.bytes >= kMaxBatchBytes) {
      ++batch.dropped;
      return;
    }
    Event& kept = batch.events.emplace_back(event.tenant.job, std::string(event.job_name),
                                            event.group.name(), event.group.members().generation());
    kept.world_size = event.group.members().world_size();
    if (event.operation != nullptr) {
      kept.operation = *event.operation;
    } else {
      kept.operation.opened = Clock::now();
      kept.error = event.failure->message();
    }
    batch.bytes += sizeof(kept) + kept.job_name.size() + kept.group.size() + kept.error.size() +
                   (kept.operation.arrivals.size() * sizeof(Arrival)) +
                   (kept.operation.gpu.spans.size() * sizeof(GpuActivity::Span));
  }

  std::list<Trace> traces_;
};

}  // namespace gradbus
