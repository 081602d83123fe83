// The commands of `gradbus`. Each prints its report and returns its exit code, or throws a Failure.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "cli/exit_code.h"
#include "cli/run_options.h"
#include "config/settings.h"

namespace gradbus::cli {

// The options that every command takes.
struct CommonOptions {
  std::optional<std::string> socket;
  std::string address;  // If set, the daemon is reached over TCP.
  TlsFiles tls;
  bool json = false;
};

ExitCode Status(const CommonOptions& common, bool ready);
ExitCode Why(const CommonOptions& common, const std::string& job);
ExitCode Abort(const CommonOptions& common, const std::string& job, const std::string& group,
               const std::string& reason);
ExitCode Drain(const CommonOptions& common, bool undo, std::optional<Milliseconds> timeout);
ExitCode Version(const CommonOptions& common);

// Shows `count` screens, or with 0 goes on until it is interrupted.
ExitCode Top(const CommonOptions& common, Milliseconds interval, uint64_t count);
ExitCode Trace(const CommonOptions& common, const std::string& job, Milliseconds duration,
               const std::string& path);
ExitCode Doctor(const CommonOptions& common);

ExitCode GetConfig(const CommonOptions& common, const std::string& key);
// Overrides settings. `words` are KEY=VALUE each, or one key and its value.
ExitCode SetConfig(const CommonOptions& common, const std::vector<std::string>& words);
ExitCode UnsetConfig(const CommonOptions& common, const std::vector<std::string>& keys);
ExitCode ReloadConfig(const CommonOptions& common);
ExitCode CheckConfig(const CommonOptions& common, const std::string& path);

// Runs the command once for each rank, and stops the rest when one fails. Returns the exit code of
// the first that did, as a shell would give it, or 0.
int RunRanks(const RunOptions& options);

// Lists the jobs for shell completion, with a short timeout. It is empty if no daemon answers.
std::vector<std::string> JobNumbers(const CommonOptions& common);

}  // namespace gradbus::cli
