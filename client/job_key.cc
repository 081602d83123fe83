#include "client/job_key.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "base/file_text.h"
#include "base/user_path.h"
#include "client/launcher_env.h"
#include "client/ticket.h"

namespace gradbus::client {
namespace {

constexpr size_t kMinKeyBytes = 32;
constexpr size_t kMaxKeyBytes = 128;

// Returns nothing for a user without a home folder.
std::string KeyPath() try { return ExpandHome("~/.config/gradbus/job-key"); } catch (const Error&) {
  return "";
}

std::string CheckedKey(std::string key, std::string_view source) {
  // Editors and shells add line ends and other invisible bytes.
  std::erase_if(key, [](char c) { return c <= ' ' || c > '~'; });
  if (key.size() >= kMinKeyBytes && key.size() <= kMaxKeyBytes) return key;
  Throw(ErrorCode::kInvalidArgument,
        "the job key in {} has {} ASCII characters, but needs {} to {} random ones; make them with "
        "`openssl rand -hex 16`",
        source, key.size(), kMinKeyBytes, kMaxKeyBytes);
}

}  // namespace

std::string FindJobKey() {
  if (const std::string_view key = Variable("GRADBUS_JOB_KEY"); !key.empty())
    return CheckedKey(std::string(key), "GRADBUS_JOB_KEY");
  const std::string path = KeyPath();
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "";
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    Throw(ErrorCode::kInvalidArgument, "other users may read the job key; run chmod 600 {:?}",
          path);
  }
  return CheckedKey(ReadFileText(path), fmt::format("{:?}", path));
}

std::string FindOrCreateJobKey() {
  if (std::string key = FindJobKey(); !key.empty()) return key;
  const std::string path = KeyPath();
  const std::string folder = path.substr(0, path.rfind('/'));
  mkdir(folder.substr(0, folder.rfind('/')).c_str(), 0700);
  mkdir(folder.c_str(), 0700);
  // Ranks on all nodes may be doing this in one shared folder. The first link wins.
  const std::string draft = fmt::format("{}.{}", path, CreateSecret());
  const bool written = !path.empty() && WriteFileText(draft, CreateSecret() + "\n");
  const int error = written && link(draft.c_str(), path.c_str()) == 0 ? 0 : errno;
  unlink(draft.c_str());
  if (std::string key = FindJobKey(); !key.empty()) return key;
  Throw(
      ErrorCode::kInvalidArgument,
      "a job without a ticket needs a job key to span nodes, but ~/.config/gradbus/job-key cannot "
      "be made ({}); set GRADBUS_JOB_KEY to the same 32 random characters on every node",
      path.empty() ? "there is no home folder" : DescribeErrno(error));
}

}  // namespace gradbus::client
