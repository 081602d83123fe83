#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace gradbus::cli {

// Scripts rely on these. `gradbus run` passes its ranks' on instead.
enum ExitCode : uint8_t {
  kDone = 0,
  kNoAnswer = 1,  // Or any other failure.
  kBadInput = 2,
  kNotPermitted = 3,
  kNoSuchJob = 4,
  kUnhealthy = 5,  // The command worked, and what it found is not well.
};

class Failure : public std::runtime_error {
 public:
  Failure(ExitCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ExitCode code() const { return code_; }

 private:
  ExitCode code_;
};

}  // namespace gradbus::cli
