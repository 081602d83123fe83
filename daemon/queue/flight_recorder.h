#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/operation.h"
#include "daemon/queue/status.h"

namespace gradbus::queue {

// The flight recorder of one group: its latest operations, and its first non-finite gradient. Once
// it is full it allocates no more.
class FlightRecorder {
 public:
  static constexpr size_t kCapacity = 128;

  // Begins the next operation's record, in place of the oldest.
  void Open(OpKind kind, int world_size, Time now);
  OpRecord& current() { return records_[(opened_ - 1) % kCapacity]; }
  const OpRecord& current() const { return records_[(opened_ - 1) % kCapacity]; }
  void Close(const OpSpec& spec, const OpStats& stats, Time now);

  const std::optional<NonFinite>& first_nonfinite() const { return first_nonfinite_; }
  std::vector<OpRecord> History() const;

 private:
  std::vector<OpRecord> records_;
  uint64_t opened_ = 0;
  std::optional<NonFinite> first_nonfinite_;
};

}  // namespace gradbus::queue
