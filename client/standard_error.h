#pragma once

#include <unistd.h>

#include <string>
#include <string_view>

namespace gradbus::client {

// Writes a line to the trainer's standard error. It bypasses stdio, whose lock may be held by a
// thread that is blocked on a stream.
inline void PrintLine(std::string_view text) {
  const std::string line = "gradbus: " + std::string(text) + "\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace gradbus::client
