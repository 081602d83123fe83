#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "base/operation.h"
#include "daemon/queue/status.h"

namespace gradbus::queue {

// The flight recorder of one group: its latest operations, and its first non-finite gradient. Once
// it is full it allocates no more.
class FlightRecorder {
 public:
  static constexpr size_t kCapacity = 128;

  // Begins the next operation's record in place of the oldest, and returns its number. `ranks` are
  // this node's.
  uint64_t Open(OpKind kind, std::span<const int> ranks, Time now);
  OpRecord& operator[](uint64_t number) { return records_[(number - 1) % kCapacity]; }
  // Ends a record, whose non-finite ranks are filled in.
  void Close(uint64_t number, const OpSpec& spec, Time now);

  const std::optional<NonFinite>& first_nonfinite() const { return first_nonfinite_; }
  // Returns the finished records, and then the first unfinished one, without their spans.
  std::vector<OpRecord> History() const;

 private:
  std::deque<OpRecord> records_;  // Operations in flight refer to theirs, so they must not move.
  uint64_t opened_ = 0;
  std::optional<NonFinite> first_nonfinite_;
};

}  // namespace gradbus::queue
