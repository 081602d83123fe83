#include "client/private_settings.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>

#include "base/file_text.h"
#include "base/setting_names.h"
#include "base/user_path.h"
#include "client/gpu/loaded_libraries.h"
#include "shm/endpoint.h"

namespace gradbus::client {
namespace {

constexpr auto kLibraryPrefixes =
    std::to_array<std::string_view>({"NCCL_", "OFI_NCCL_", "FI_", "UCX_", "CUDA_MPS_", "GRPC_"});

const SettingName* SettingOf(std::string_view variable) {
  static constexpr SettingName kConfig = {"config", true};
  if (!variable.starts_with("GRADBUS_") || variable == "GRADBUS_SOCKET") return nullptr;
  if (variable == "GRADBUS_CONFIG") return &kConfig;
  const auto* found = std::ranges::find_if(kSettingNames, [&](const SettingName& setting) {
    return SettingVariable(setting.name) == variable;
  });
  return found == kSettingNames.end() ? nullptr : found;
}

bool AffectsDaemon(std::string_view name, std::string_view value) {
  // The daemon sees every GPU, unless this names a MIG instance.
  if (name == "CUDA_VISIBLE_DEVICES") return value.find("MIG-") != std::string::npos;
  const auto is_prefix = [&](std::string_view prefix) { return name.starts_with(prefix); };
  return SettingOf(name) != nullptr ? !value.empty()
                                    : std::ranges::any_of(kLibraryPrefixes, is_prefix);
}

bool NamesFile(std::string_view name, std::string_view value) {
  const SettingName* setting = SettingOf(name);
  // The loader searches for a library's bare name.
  return setting != nullptr && setting->is_path &&
         (setting->name != "nccl" || value.find('/') != std::string::npos);
}

std::pair<std::string_view, std::string_view> SplitVariable(std::string_view entry) {
  const std::string_view name = entry.substr(0, entry.find('='));
  return {name, entry.substr(std::min(name.size() + 1, entry.size()))};
}

// Returns a text that changes when the file is edited or replaced.
std::string FileVersion(const std::string& path) {
  struct stat status{};
  stat(path.c_str(), &status);
  return fmt::format("{} {} {}.{}\n", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec);
}

std::string DescribeInherited() {
  // The daemon raises its soft limits, but by then the stack's has set the size of its threads.
  rlimit limit{};
  getrlimit(RLIMIT_STACK, &limit);
  std::string text = fmt::format("limits {}", limit.rlim_cur);
  for (int resource = 0; resource < RLIM_NLIMITS; ++resource) {
    if (getrlimit(resource, &limit) == 0) text += fmt::format(" {}", limit.rlim_max);
  }
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  text += fmt::format("\npriority {} {}\nnetwork {}\n", getpriority(PRIO_PROCESS, getpid()),
                      sched_getscheduler(getpid()), network.st_ino);
  for (const char* name : {"LD_LIBRARY_PATH", "LD_PRELOAD"}) {
    if (const char* value = secure_getenv(name)) text += fmt::format("{}={}\n", name, value);
  }
  return text + ReadFileText("/proc/self/cgroup");
}

std::string Serialize(const PrivateSettings& settings) {
  std::string text = settings.inherited + '\0' + settings.folder + '\0' + settings.nccl + '\0';
  for (const auto& [name, value] : settings.variables)
    text += fmt::format("{}={}{}", name, value, '\0');
  return text;
}

}  // namespace

PrivateSettings PrivateSettings::OfThisProcess() {
  PrivateSettings settings = {{}, "", "", DescribeInherited()};
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const auto [name, value] = SplitVariable(*entry);
    if (AffectsDaemon(name, value)) settings.variables.emplace(name, value);
  }
  for (const auto& [name, value] : settings.variables) {
    if (!NamesFile(name, value)) continue;
    const std::string path = ExpandHome(value);
    settings.inherited += FileVersion(path);
    std::error_code ignored;
    if (!path.starts_with('/')) settings.folder = std::filesystem::current_path(ignored);
  }
  if (!settings.variables.contains("GRADBUS_NCCL")) settings.nccl = LoadedNcclPath().value_or("");
  return settings;
}

PrivateSettings PrivateSettings::Read(const std::string& path) {
  const std::vector<std::string> parts = ReadFileParts(path, '\0');
  if (parts.size() < 3) return {};
  PrivateSettings settings = {{}, parts[1], parts[2], parts[0]};
  for (size_t i = 3; i < parts.size(); ++i) settings.variables.emplace(SplitVariable(parts[i]));
  return settings;
}

void PrivateSettings::Write(const std::string& path) const {
  if (WriteFileText(path, Serialize(*this))) return;
  const int error = errno;
  Throw(ErrorCode::kDaemonUnavailable,
        "cannot write {:?} for a private daemon: {}; set TMPDIR to a folder you can write", path,
        DescribeErrno(error));
}

std::string PrivateSettings::Socket() const {
  return shm::PrivateSocket(std::hash<std::string>()(Serialize(*this)));
}

std::vector<std::string> PrivateSettings::Environment() const {
  std::vector<std::string> environment;
  for (const auto& [name, value] : variables) {
    const std::string full = NamesFile(name, value)
                                 ? (std::filesystem::path(folder) / ExpandHome(value)).string()
                                 : value;
    environment.push_back(fmt::format("{}={}", name, full));
  }
  if (!nccl.empty()) environment.push_back("GRADBUS_NCCL=" + nccl);
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const auto [name, value] = SplitVariable(*entry);
    if (!AffectsDaemon(name, value) && SettingOf(name) == nullptr) environment.emplace_back(*entry);
  }
  return environment;
}

}  // namespace gradbus::client
