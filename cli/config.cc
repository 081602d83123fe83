// `gradbus config`: shows, changes and checks the daemon's settings.
#include <absl/strings/ascii.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "base/error.h"
#include "base/user_path.h"
#include "cli/control_client.h"
#include "client/discovery.h"
#include "config/file.h"

namespace gradbus::cli {
namespace {

// Formats a setting as a line of a config file, with `remark` as its comment.
std::string SettingLine(const v1::Setting& setting, std::string_view remark) {
  return fmt::format("{:<40}  # {}\n", config::FileLine(setting.key(), setting.value()), remark);
}

std::string SettingLines(const google::protobuf::RepeatedPtrField<v1::Setting>& settings,
                         std::string_view remark) {
  std::string text;
  for (const v1::Setting& setting : settings) text += SettingLine(setting, remark);
  return text;
}

ExitCode Report(const CommonOptions& common, const v1::ConfigChange& change) {
  const std::string text = SettingLines(change.applied(), "applied") +
                           SettingLines(change.needs_restart(), "needs a restart");
  const std::string plain = text.empty() ? "Nothing has changed.\n" : text;
  fmt::print("{}", common.json ? JsonText(change) : plain);
  return kDone;
}

void Add(v1::SetConfigRequest& request, const std::string& key, const std::string& value) {
  v1::Setting& setting = *request.add_settings();
  setting.set_key(Utf8(key, "key"));
  setting.set_value(Utf8(value, "value"));
}

// Has gradbusd try the file's settings on this machine. It prints why if it refuses them.
bool DaemonAccepts(const config::Resolved& resolved) {
  // The settings go as flags, since a file that is a pipe cannot be read again.
  std::vector<std::string> words = {client::DaemonProgram(), "--dry-run", "--config=/dev/null"};
  for (const config::Value& value : resolved.values) {
    unsetenv(value.key->variable().c_str());  // NOLINT(concurrency-mt-unsafe): it has one thread.
    if (value.source == config::Source::kFile && !value.text.empty())
      words.push_back(fmt::format("--{}={}", value.key->name, value.text));
  }
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  std::signal(SIGCHLD, SIG_DFL);
  pid_t pid = 0;
  if (const int error =
          posix_spawnp(&pid, arguments[0], nullptr, nullptr, arguments.data(), environ)) {
    throw Failure(kNoAnswer, fmt::format("cannot run {:?} to check the file: {}; put it on PATH",
                                         words[0], DescribeErrno(error)));
  }
  int status = 0;
  return TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) == pid && status == 0;
}

}  // namespace

ExitCode GetConfig(const CommonOptions& common, const std::string& key) {
  const v1::GetConfigResponse all = ControlClient(common).Call(&Stub::GetConfig);
  if (!key.empty()) {
    auto setting = std::ranges::find(all.settings(), key, &v1::Setting::key);
    if (setting == all.settings().end())
      setting = std::ranges::find(all.settings(), config::FindKey(key).name, &v1::Setting::key);
    if (setting == all.settings().end())
      throw Failure(kBadInput, fmt::format("that gradbusd has no key {:?}; upgrade it", key));
    fmt::print("{}", common.json ? JsonText(*setting) : setting->value() + "\n");
    return kDone;
  }
  std::string text = all.file().empty() ? "" : fmt::format("# The file is {}\n", all.file());
  if (!all.reload_error().empty()) text += "# Its last reload was refused; see gradbus doctor\n";
  for (const v1::Setting& setting : all.settings()) {
    std::string remark = absl::AsciiStrToLower(v1::Setting::Source_Name(setting.source()));
    const auto next = std::ranges::find(all.needs_restart(), setting.key(), &v1::Setting::key);
    if (next != all.needs_restart().end())
      remark += fmt::format("; a restart makes it {:?}", next->value());
    text += SettingLine(setting, remark);
  }
  fmt::print("{}", common.json ? JsonText(all) : text);
  return kDone;
}

ExitCode SetConfig(const CommonOptions& common, const std::vector<std::string>& words) {
  v1::SetConfigRequest request;
  if (words.size() == 2 && words[0].find('=') == std::string::npos) {
    Add(request, words[0], words[1]);
    return Report(common, ControlClient(common).Call(&Stub::SetConfig, request));
  }
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos) {
      throw Failure(kBadInput,
                    fmt::format("{:?} is not KEY=VALUE; quote a value that has spaces", word));
    }
    Add(request, word.substr(0, equals), word.substr(equals + 1));
  }
  return Report(common, ControlClient(common).Call(&Stub::SetConfig, request));
}

ExitCode UnsetConfig(const CommonOptions& common, const std::vector<std::string>& keys) {
  v1::SetConfigRequest request;
  for (const std::string& key : keys) Add(request, key, "");
  return Report(common, ControlClient(common).Call(&Stub::SetConfig, request));
}

ExitCode ReloadConfig(const CommonOptions& common) {
  return Report(common, ControlClient(common).Call(&Stub::ReloadConfig));
}

ExitCode CheckConfig(const CommonOptions& common, const std::string& path) {
  const config::Layer file = config::ReadFile(ExpandHome(path));
  const config::Resolved resolved = config::Resolve({file});
  // A daemon that started from here would read these too, but they must not hide the file's faults.
  config::Resolve({file, config::ReadVariables()});
  if (!DaemonAccepts(resolved))
    throw Failure(kBadInput, fmt::format("gradbusd would not start with {:?}", path));
  v1::GetConfigResponse found;
  std::string text;
  for (const config::Value& value : resolved.values) {
    if (value.source != config::Source::kFile) continue;
    v1::Setting& setting = *found.add_settings();
    setting.set_key(value.key->name);
    setting.set_value(value.text);
    setting.set_source(v1::Setting::FILE);
    setting.set_live(value.key->applies == config::Key::Applies::kAtOnce);
    text += config::FileLine(setting.key(), setting.value()) + "\n";
  }
  fmt::print("{}", common.json ? JsonText(found) : text + "# The file is valid.\n");
  return kDone;
}

}  // namespace gradbus::cli
