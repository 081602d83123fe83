#include "cli/process_tree.h"

#include <unistd.h>

#include <charconv>
#include <csignal>
#include <filesystem>
#include <string>
#include <vector>

#include "base/file_text.h"

namespace gradbus::cli {
namespace {

// Returns 0 unless the text is a number.
pid_t PidIn(const std::string& text) {
  pid_t pid = 0;
  std::from_chars(text.data(), text.data() + text.size(), pid);
  return pid;
}

// Adds the children that the kernel would hand to another parent as soon as `parent` has died.
void AddChildrenInOtherSessions(pid_t parent, std::vector<pid_t>& tree) {
  std::error_code gone;
  const pid_t session = getsid(parent);
  const bool listed_already = session == tree[0];
  std::filesystem::directory_iterator thread("/proc/" + std::to_string(parent) + "/task", gone);
  for (; thread != std::filesystem::directory_iterator(); thread.increment(gone)) {
    for (const std::string& word : ReadFileParts(thread->path() / "children", ' ')) {
      const pid_t child = PidIn(word);
      if (child > 0 && (!listed_already || getsid(child) != session)) tree.push_back(child);
    }
  }
}

}  // namespace

void KillProcessTree(pid_t leader) {
  std::vector<pid_t> tree = {leader};
  std::error_code unknown;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", unknown)) {
    const pid_t pid = PidIn(entry.path().filename());
    if (pid > 0 && pid != leader && getsid(pid) == leader) tree.push_back(pid);
  }
  for (size_t i = 0; i < tree.size(); ++i) AddChildrenInOtherSessions(tree[i], tree);
  kill(-leader, SIGKILL);
  for (const pid_t pid : tree) {
    // A process that has only just been forked leads no process group yet.
    if (pid != leader || getsid(pid) == getsid(0)) kill(pid, SIGKILL);
  }
}

}  // namespace gradbus::cli
