#pragma once

#include <algorithm>
#include <cstdint>

#include "daemon/engine/engine.h"

namespace gradbus::engine {

// The base of executors that run one slice at a time. A slice is a run of consecutive steps whose
// inputs are ready.
class SlicedExecutor : public GroupExecutor {
 public:
  void Start(const Work& work) final {
    work_ = work;
    slice_ = {};
    max_steps_ = MaxSliceSteps();
    // A slice of half the slots leaves the rank the other half to fill and empty meanwhile.
    if (std::ranges::any_of(work.requests, &Request::staging))
      max_steps_ = std::min<uint64_t>(max_steps_, work.plan->steps().slots() / 2);
  }

  Progress Run(uint64_t ready_steps, OpStats& stats) final {
    bool advanced = !busy() && ready_steps > slice_.end;
    if (advanced) {
      slice_.end = std::min(ready_steps, slice_.end + max_steps_);
      StartSlice(slice_);
    }
    if (busy() && TryFinishSlice(stats)) {
      slice_.begin = slice_.end;
      advanced = true;
    }
    return {advanced, slice_.begin, slice_.begin == work_.plan->steps().count()};
  }

  void Cancel() final {
    if (busy()) CancelSlice();
    slice_ = {};
  }

  bool busy() const final { return !slice_.empty(); }

 protected:
  const Work& work() const { return work_; }

 private:
  virtual uint64_t MaxSliceSteps() const = 0;
  virtual void StartSlice(Range steps) = 0;
  // If the slice has written all its results, adds what it saw to `stats` and returns true.
  virtual bool TryFinishSlice(OpStats& stats) = 0;
  virtual void CancelSlice() = 0;

  Work work_;
  uint64_t max_steps_ = 0;
  Range slice_;  // Between slices, it is empty and begins at the first unfinished step.
};

}  // namespace gradbus::engine
