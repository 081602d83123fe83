#pragma once

#include <cstdint>

#include "base/error.h"

namespace gradbus::client {

// Records which operations of a failed generation succeeded, and what the others may have written.
struct FailureRecord {
  // Returns the error of operation `sequence`, which must be after `last_success`.
  Error ErrorOf(uint64_t sequence) const;

  Error failure;
  uint64_t last_success = 0;
  // What the first failed operation may have written. Operations run one by one, so the later ones
  // have written nothing.
  uint32_t touched = 0;
  uint64_t last_submitted = 0;
};

}  // namespace gradbus::client
