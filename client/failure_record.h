#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"

namespace gradbus::client {

// Records which sends and receives of a generation have failed.
struct MessageFailures {
  MessageFailures(Error cause, uint64_t posted) : failure(std::move(cause)), last_posted(posted) {}

  bool HasFailed(uint64_t number) const { return number > last_posted || touched.contains(number); }
  // Throws the message's error, if it has failed.
  void Check(uint64_t number) const;

  Error failure;
  uint64_t last_posted = 0;
  std::map<uint64_t, bool> touched;  // For each, whether it may have written its output.
};

// Records which operations of a failed generation succeeded, and what the others may have written.
struct FailureRecord {
  // Returns the error of operation `sequence`, which must be after `last_success`.
  Error ErrorOf(uint64_t sequence) const;

  Error failure;
  uint64_t last_success = 0;
  // What each failed operation may have written, from the first. The later ones have not started.
  std::vector<uint32_t> touched;
  uint64_t last_submitted = 0;
  std::optional<MessageFailures> messages = std::nullopt;
};

}  // namespace gradbus::client
