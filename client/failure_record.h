#pragma once

#include <cstdint>

#include "base/error.h"

namespace gradbus::client {

// What became of the operations of a generation that has failed.
struct FailureRecord {
  // Why operation `sequence`, which is after `last_success`, failed, and what it may have written.
  Error ErrorOf(uint64_t sequence) const;

  Error failure;
  uint64_t last_success = 0;
  // What the first failed operation may have written. Operations run one by one, so the later ones
  // have written nothing.
  uint32_t touched = 0;
  uint64_t last_submitted = 0;
};

}  // namespace gradbus::client
