// What one rank asks for in one operation, after its session has checked it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/clock.h"
#include "base/gpu.h"
#include "base/operation.h"

namespace gradbus {

// The addresses of one rank's tensor in the daemon. A null address means that the side is staged.
struct TensorMemory {
  std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::byte* accumulator = nullptr;
};

// When a rank came to an operation.
struct Arrival {
  int rank = 0;
  Time time = kNever;
};

struct Request {
  OpSpec spec;
  Milliseconds timeout{};  // Zero selects the group's timeout.
  std::vector<TensorShape> shapes;
  std::vector<TensorMemory> memory;
  std::byte* staging = nullptr;  // The rank's staging slots, or null if nothing is staged.
  uint64_t staged_bytes = 0;
  int gpu = kHost;  // The GPU on which all of `memory` lies.
  int cpu = -1;     // One near its inputs on the host, as the rank claims. It may be any number.
  uint32_t overlaps = 0;  // It may run beside so many operations before it, as the rank claims.
  bool offers_exchange = false;  // The rank could run it with the others, and stages nothing yet.
};

}  // namespace gradbus
