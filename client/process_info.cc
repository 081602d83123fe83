#include "client/process_info.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/file_text.h"

namespace gradbus::client {
namespace {

std::vector<std::string> ReadProcFile(int pid, const char* name, char separator) {
  return ReadFileParts(fmt::format("/proc/{}/{}", pid, name), separator);
}

struct ProcessStat {
  char state = 0;
  int parent = 0;
  int session = 0;
  int terminal = 0;
};

ProcessStat StatOf(int pid) {
  const std::vector<std::string> text = ReadProcFile(pid, "stat", '\0');
  ProcessStat stat;
  if (text.empty()) return stat;
  // The program's name comes first, and may hold parentheses and spaces.
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the kernel writes these.
  std::sscanf(&text[0][text[0].rfind(')') + 1], " %c %d %*d %d %d", &stat.state, &stat.parent,
              &stat.session, &stat.terminal);
  return stat;
}

}  // namespace

std::vector<std::string> CommandLineOf(int pid) { return ReadProcFile(pid, "cmdline", '\0'); }

bool HasMapped(int pid, std::string_view library) {
  return std::ranges::any_of(ReadProcFile(pid, "maps", '\n'), [&](const std::string& line) {
    return line.find(library) != std::string::npos;
  });
}

VariableSource FindSourceOf(const std::vector<const char*>& names) {
  VariableSource source = {getpid()};
  for (; source.pid != 0;
       source = {StatOf(source.pid).parent, source.distance + 1, true, source.pid}) {
    const std::vector<std::string> environment = ReadProcFile(source.pid, "environ", '\0');
    source.readable = !environment.empty();
    const auto inherited = [&](const char* name) {
      const char* value = secure_getenv(name);
      return value != nullptr &&
             std::ranges::count(environment, fmt::format("{}={}", name, value)) != 0;
    };
    if (!std::ranges::all_of(names, inherited)) break;
  }
  if (source.distance == 0) source.child = std::exchange(source.pid, getppid());
  return source;
}

int ParentOf(int pid) { return StatOf(pid).parent; }

bool IsStopped(int pid) { return StatOf(pid).state == 'T'; }

bool HasSimilarChild(int parent, int child) {
  const auto command_of = [](std::string_view pid) {
    std::string command = ReadFileText(fmt::format("/proc/{}/cmdline", pid));
    std::erase_if(command, [](unsigned char c) { return std::isdigit(c) != 0; });
    return command;
  };
  const std::string own = std::to_string(child);
  return std::ranges::any_of(ReadFileParts(fmt::format("/proc/{0}/task/{0}/children", parent), ' '),
                             [&](const std::string& other) {
                               return other != own && command_of(other) == command_of(own);
                             });
}

bool IsLoginShell(int pid) {
  const ProcessStat stat = StatOf(pid);
  return stat.session == pid && stat.terminal != 0;
}

}  // namespace gradbus::client
