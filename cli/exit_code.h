#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace gradbus::cli {

// The exit codes of `gradbus`, which scripts rely on. `gradbus run` passes on its ranks' code.
enum ExitCode : uint8_t {
  kDone = 0,
  kNoAnswer = 1,  // Or any other failure.
  kBadInput = 2,
  kNotPermitted = 3,
  kNoSuchJob = 4,
  kUnhealthy = 5,  // The command worked, and found a problem.
};

// An error that ends the command with a given exit code.
class Failure : public std::runtime_error {
 public:
  Failure(ExitCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ExitCode code() const { return code_; }

 private:
  ExitCode code_;
};

}  // namespace gradbus::cli
