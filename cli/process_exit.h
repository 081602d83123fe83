// Describes how a rank's process has ended.
#pragma once

#include <fmt/format.h>
#include <sys/wait.h>

#include <cstdio>
#include <cstring>
#include <string>

namespace gradbus::cli {

// A shell adds this to the number of the signal that has ended a process.
inline constexpr int kSignalBase = 128;

struct ProcessExit {
  int rank = 0;
  pid_t pid = 0;
  int status = 0;  // As waitpid() gives it.
};

// Returns the exit code as a shell would.
inline int ExitCodeOf(int status) {
  return WIFEXITED(status) ? WEXITSTATUS(status) : kSignalBase + WTERMSIG(status);
}

inline std::string Describe(const ProcessExit& exit) {
  const std::string process = fmt::format("rank {} (pid {})", exit.rank, exit.pid);
  if (WIFEXITED(exit.status))
    return fmt::format("{} exited with code {}", process, WEXITSTATUS(exit.status));
  const int signal = WTERMSIG(exit.status);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc's buffer is the thread's own.
  return fmt::format("{} was ended by signal {} ({})", process, signal, strsignal(signal));
}

// Prints a line of `gradbus run`. Unlike fmt::println(), it does not throw once the terminal has
// gone.
inline void Say(const std::string& text) { std::fprintf(stderr, "gradbus: %s\n", text.c_str()); }

}  // namespace gradbus::cli
