// How an operation is cut into steps, and where a step lies in a rank's staging area.
//
// The full tensors, laid end to end, are cut into steps of equal length. A step is the unit of
// work for an engine thread and the content of one staging slot. Client and daemon derive this
// from the operation alone, so ranks that stage and ranks that do not stay in step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/operation.h"

namespace gradbus {

struct StagingGeometry {
  // Returns the size of the slots that messages pass through.
  size_t message_slot_bytes() const { return std::min<size_t>(slot_bytes, size_t{256} << 10); }

  uint32_t slots = 0;
  uint32_t slot_bytes = 0;  // A multiple of 4096.
};

// A step reads and writes every rank. In a large group it is cut into several tasks, so that no
// task holds a thread for longer than a step of this many ranks would.
inline constexpr size_t kRanksPerTask = 8;

inline uint64_t TasksPerStep(size_t world_size) {
  return (world_size + kRanksPerTask - 1) / kRanksPerTask;
}

class Steps {
 public:
  Steps() = default;
  Steps(const OpSpec& spec, uint64_t total_elements, StagingGeometry staging)
      : staging_(staging),
        total_(total_elements),
        input_size_(SizeOf(spec.input_type)),
        output_size_(SizeOf(spec.output_type)),
        accumulator_size_(spec.schedule.accumulates ? SizeOf(spec.reduce_type) : 0) {
    // A result replaces its input in the slot if it fits exactly, which halves the cache traffic.
    const bool shared = input_size_ == output_size_;
    const size_t element_bytes = shared ? input_size_ : input_size_ + output_size_;
    length_ = staging.slot_bytes / (element_bytes + accumulator_size_) / kGranule * kGranule;
    output_base_ = shared ? 0 : length_ * input_size_;
    accumulator_base_ = length_ * element_bytes;
    count_ = (total_ + length_ - 1) / length_;
  }

  uint64_t count() const { return count_; }
  uint32_t slots() const { return staging_.slots; }

  // Returns a step's positions in the full tensors laid end to end.
  Range Positions(uint64_t step) const {
    return {step * length_, std::min(total_, (step + 1) * length_)};
  }

  // Returns the positions of the non-empty `steps`.
  Range Positions(Range steps) const {
    return {Positions(steps.begin).begin, Positions(steps.end - 1).end};
  }
  // Returns one of the `parts` that a step's positions are cut into. The last ones may be empty.
  Range Positions(uint64_t step, uint64_t part, uint64_t parts) const {
    const uint64_t length = ((length_ / kGranule) + parts - 1) / parts * kGranule;
    const Range whole = Positions(step);
    return whole.Intersect({whole.begin + (part * length), whole.begin + ((part + 1) * length)});
  }

  // These return the byte offset in the staging area of the element at `position`, which lies in
  // `step`.
  size_t InputOffset(uint64_t step, uint64_t position) const {
    return SlotOffset(step) + ((position - (step * length_)) * input_size_);
  }
  size_t OutputOffset(uint64_t step, uint64_t position) const {
    return SlotOffset(step) + output_base_ + ((position - (step * length_)) * output_size_);
  }
  size_t AccumulatorOffset(uint64_t step, uint64_t position) const {
    return SlotOffset(step) + accumulator_base_ +
           ((position - (step * length_)) * accumulator_size_);
  }

 private:
  // Steps begin on cache lines whatever the type.
  static constexpr size_t kGranule = 64;

  size_t SlotOffset(uint64_t step) const { return (step % staging_.slots) * staging_.slot_bytes; }

  StagingGeometry staging_;
  uint64_t total_ = 0;
  size_t input_size_ = 0;
  size_t output_size_ = 0;
  size_t accumulator_size_ = 0;
  uint64_t length_ = 0;
  size_t output_base_ = 0;
  size_t accumulator_base_ = 0;
  uint64_t count_ = 0;
};

}  // namespace gradbus
