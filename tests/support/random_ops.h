// Seeded random operations against the reference, in whatever memory a test supplies.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "gradbus.hpp"
#include "tests/support/reference.h"

namespace gradbus::test {

// Bytes that the host may be unable to touch.
class Memory {
 public:
  virtual ~Memory() = default;

  virtual std::byte* data() = 0;
  virtual void Write(std::span<const std::byte> bytes) = 0;
  virtual Bytes Read() const = 0;
};

struct RandomOpsOptions {
  std::function<std::unique_ptr<Memory>(size_t bytes)> allocate;
  // How far into its memory an array of such elements begins.
  std::function<size_t(size_t element_bytes)> offset;
  std::function<void*()> stream = [] { return nullptr; };
  // Floating-point sums get values for which no order or rounding matters.
  bool exact_sums = false;
  bool on_gpu = false;     // Then every rank takes some part in a scatter.
  std::vector<int> nodes;  // Each rank's. Empty if all are on one.
};

// Runs one rank's part in share number `share` of `shares`. The shares divide the types and
// reductions between them, and draw the rest at random.
void RunRandomOps(Group& group, const RandomOpsOptions& options, int share, int shares);

}  // namespace gradbus::test
