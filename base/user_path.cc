#include "base/user_path.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "base/error.h"

namespace gradbus {
namespace {

// Returns the home folder of `user`, or with an empty name the caller's. It is empty if unknown.
std::string HomeOf(const std::string& user) {
  const char* variable = secure_getenv("HOME");
  if (user.empty() && variable != nullptr && *variable != '\0') return variable;
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> strings(size_t{1} << 16);
  if (user.empty()) {
    getpwuid_r(geteuid(), &entry, strings.data(), strings.size(), &found);
  } else {
    getpwnam_r(user.c_str(), &entry, strings.data(), strings.size(), &found);
  }
  return found != nullptr ? entry.pw_dir : "";
}

}  // namespace

std::string ExpandHome(std::string_view path) {
  if (path.starts_with('$') || path.find("/$") != std::string::npos ||
      path.find("${") != std::string::npos) {
    Throw(ErrorCode::kInvalidArgument,
          "{:?} has a variable, which only a shell would expand; write the path out, or begin it "
          "with ~/",
          path);
  }
  if (!path.starts_with('~')) return std::string(path);
  const std::string_view prefix = path.substr(0, path.find('/'));
  std::string home = HomeOf(std::string(prefix.substr(1)));
  if (home.empty()) {
    Throw(ErrorCode::kInvalidArgument, "{:?} is no user's home folder; write the path out", prefix);
  }
  return home.append(path.substr(prefix.size()));
}

}  // namespace gradbus
