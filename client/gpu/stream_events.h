#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "gpu/driver.h"

namespace gradbus::client {

// Records CUDA events that mark where streams did something for a group's operations, and reuses
// them once they are forgotten. Calls need the context to be current, and the owner's lock.
class StreamEvents {
 public:
  explicit StreamEvents(const gpu::Driver& cu) : cu_(cu) {}

  // Marks the end of the work that `stream` now has, as being for operation `sequence`.
  void Record(CUstream stream, uint64_t sequence);
  // Makes `waiter` wait for every mark up to `sequence`. That needs them to be recorded in order.
  void Await(CUstream waiter, uint64_t sequence) const;

  void ForgetThrough(uint64_t sequence);
  // Forgets the marks that their streams have passed.
  void ForgetReached();

  // Hands over all the events, which the caller must destroy.
  void MoveTo(std::vector<CUevent>& events);

 private:
  struct Mark {
    uint64_t sequence = 0;
    CUevent event = nullptr;
  };

  // Forgets each stream's oldest marks for as long as `over` holds.
  template <class Predicate>
  void ForgetWhile(Predicate over);

  const gpu::Driver& cu_;
  std::map<CUstream, std::deque<Mark>> marks_;
  std::vector<CUevent> spare_;
};

}  // namespace gradbus::client
