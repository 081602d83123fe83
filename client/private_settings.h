#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gradbus::client {

// Everything that a private daemon takes from the process that starts it. The daemon's socket is
// named after these, so two jobs share a daemon only if each would have started the same one.
struct PrivateSettings {
  static PrivateSettings OfThisProcess();
  // Returns what Write() has put in a file, or empty settings if the file cannot be read.
  static PrivateSettings Read(const std::string& path);
  void Write(const std::string& path) const;

  bool empty() const { return inherited.empty(); }
  std::string Socket() const;
  // Returns this process's environment, with these settings in place of its own.
  std::vector<std::string> Environment() const;

  // The daemon's settings, and the variables of the libraries that it uses.
  std::map<std::string, std::string, std::less<>> variables;
  std::string folder;  // Where the relative paths among them start, if there are any.
  std::string nccl;    // The NCCL library that the trainer has loaded, if any.
  // Describes the rest, which no variable can pass on: resource limits, the cgroup and so on.
  std::string inherited;
};

}  // namespace gradbus::client
