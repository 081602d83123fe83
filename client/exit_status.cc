#include "client/exit_status.h"

#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "client/group_handle.h"
#include "client/per_process.h"
#include "client/standard_error.h"

namespace gradbus::client {
namespace {

struct ExitChecks {
  std::mutex mutex;
  std::map<gradbus_group*, bool> groups;  // The value says whether the exit waits for it.
  std::optional<std::string> failure;     // The first one.
};

std::optional<std::string> FindUnreportedFailure() {
  auto& checks = PerProcess<ExitChecks>();
  const std::scoped_lock lock(checks.mutex);
  try {
    for (const auto& [group, waits] : checks.groups) {
      if (waits) group->WaitAtExit();
      if (const auto failure = group->UnreportedFailure(/*or_unfinished=*/true))
        throw Error(*failure);
    }
  } catch (const Error& error) {
    return checks.failure.value_or(error.what());
  }
  return checks.failure;
}

void CheckExitStatus(int status, void*) {
  if (status != 0) return;
  const std::optional<std::string> failure = FindUnreportedFailure();
  if (!failure) return;
  PrintLine(*failure);
  PrintLine(fmt::format(
      "process {} ends with code {}, because it never learned the outcome of that operation; wait "
      "for every operation, and handle its error",
      getpid(), GRADBUS_EXIT_UNREPORTED_FAILURE));
  // glibc lets an exit handler call exit(). It runs the remaining handlers, and uses the new code.
  std::exit(GRADBUS_EXIT_UNREPORTED_FAILURE);  // NOLINT(concurrency-mt-unsafe)
}

// Runs when the library is loaded, so that the check follows the program's own exit handlers and
// static destructors, which may yet wait for operations or leave groups.
[[gnu::constructor(101)]] void InstallExitCheck() { on_exit(CheckExitStatus, nullptr); }

}  // namespace

void CheckAtExit(gradbus_group& group) {
  auto& checks = PerProcess<ExitChecks>();
  const std::scoped_lock lock(checks.mutex);
  checks.groups[&group] = false;
}

void WaitAtExit(gradbus_group& group) {
  auto& checks = PerProcess<ExitChecks>();
  const std::scoped_lock lock(checks.mutex);
  checks.groups[&group] = true;
}

void ForgetAtExit(gradbus_group& group) {
  auto& checks = PerProcess<ExitChecks>();
  const std::scoped_lock lock(checks.mutex);
  checks.groups.erase(&group);
}

void FailAtExit(std::string_view message) {
  auto& checks = PerProcess<ExitChecks>();
  const std::scoped_lock lock(checks.mutex);
  if (!checks.failure) checks.failure = message;
}

void ClearFailureAtExit() {
  auto& checks = PerProcess<ExitChecks>();
  const std::scoped_lock lock(checks.mutex);
  checks.failure.reset();
}

}  // namespace gradbus::client
