#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "daemon/queue/operation.h"

namespace gradbus::queue {

// The operations that a group has in flight. They begin and finish in order.
//
// Across nodes, a later one agrees with the other nodes while an earlier one moves its data, and
// moves its own while that one collects its statistics. On one node, operations on GPU memory run
// side by side unless their memory overlaps, so that their kernels can share a batch.
class OperationWindow {
 public:
  // `create_executors` is called for each of the up to `depth` operations, once that is needed.
  OperationWindow(Operation::Dependencies dependencies, size_t depth,
                  std::function<Operation::Executors(size_t index)> create_executors)
      : dependencies_(std::move(dependencies)),
        depth_(depth),
        create_executors_(std::move(create_executors)) {
    Grow();
  }

  // As Operation::Advance().
  bool Advance(Time now) {
    bool advanced = false;
    for (;;) {
      const uint64_t completions = current().completions();
      advanced |= operations_[0]->Advance(now, {});
      if (current().completions() == completions) break;
      std::ranges::rotate(operations_, operations_.begin() + 1);
      // One that has begun must learn that it is now the current one before anybody asks it.
      if (current().state() == Operation::State::kIdle) return true;
    }
    size_t written = 0;  // How many of the first have written their results.
    for (size_t ahead = 1; ahead < depth_ && operations_[ahead - 1]->admits_next(); ++ahead) {
      if (written == ahead - 1 && operations_[written]->written()) ++written;
      if (ahead == operations_.size()) Grow();
      Operation& operation = *operations_[ahead];
      advanced |= operation.Advance(now, {ahead, ahead - written > operation.overlaps()});
    }
    return advanced;
  }

  // Returns the oldest, which may be idle.
  const Operation& current() const { return *operations_[0]; }
  bool busy() const { return AnyIs(&Operation::busy); }
  bool waits_for_gpu() const { return AnyIs(&Operation::waits_for_gpu); }

 private:
  void Grow() {
    operations_.push_back(
        std::make_unique<Operation>(dependencies_, create_executors_(operations_.size())));
  }
  bool AnyIs(bool (Operation::*property)() const) const {
    for (const std::unique_ptr<Operation>& operation : operations_) {
      if (operation->state() == Operation::State::kIdle) break;
      if (((*operation).*property)()) return true;
    }
    return false;
  }

  const Operation::Dependencies dependencies_;
  const size_t depth_;
  const std::function<Operation::Executors(size_t)> create_executors_;
  std::vector<std::unique_ptr<Operation>> operations_;  // The idle ones come last.
};

}  // namespace gradbus::queue
