#pragma once

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "daemon/queue/operation.h"

namespace gradbus::queue {

// The operations that a group has in flight. They finish in order, but a later one agrees with the
// other nodes while an earlier one moves its data, and moves its own while that one collects its
// statistics. A stream of operations therefore waits for neither.
class OperationWindow {
 public:
  // It holds one operation for each of `executors`, which it borrows.
  OperationWindow(Operation::Dependencies dependencies,
                  const std::vector<Operation::Executors>& executors)
      : dependencies_(std::move(dependencies)) {
    for (const Operation::Executors& each : executors)
      operations_.emplace_back(dependencies_, each);
  }

  // As Operation::Advance().
  bool Advance(Time now) {
    const uint64_t completions = current().completions();
    bool advanced = At(0).Advance(now, {});
    if (current().completions() != completions) {
      first_ = (first_ + 1) % operations_.size();
      // The next is now the current one, and has to know that before anybody asks it.
      if (operations_.size() > 1) Advance(now);
      return true;
    }
    bool blocked = false;
    for (size_t ahead = 1; ahead < operations_.size() && At(ahead - 1).started(); ++ahead) {
      blocked |= !At(ahead - 1).written();
      advanced |= At(ahead).Advance(now, {ahead, blocked});
    }
    return advanced;
  }

  // Returns the oldest, which may be idle.
  const Operation& current() const { return operations_[first_]; }
  bool busy() const { return std::ranges::any_of(operations_, &Operation::busy); }
  bool waits_for_gpu() const { return std::ranges::any_of(operations_, &Operation::waits_for_gpu); }

 private:
  Operation& At(size_t ahead) { return operations_[(first_ + ahead) % operations_.size()]; }

  const Operation::Dependencies dependencies_;
  std::deque<Operation> operations_;
  size_t first_ = 0;
};

}  // namespace gradbus::queue
