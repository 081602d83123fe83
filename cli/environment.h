// Changes this process's environment, which its client reads and its ranks inherit.
#pragma once

#include <fmt/format.h>

#include <cstdlib>
#include <map>
#include <string>

namespace gradbus::cli {

// What one child process gets in addition to this process's environment.
using Variables = std::map<std::string, std::string>;

// NOLINTBEGIN(concurrency-mt-unsafe): only later threads read the environment.
template <class Value>
void Export(const char* name, const Value& value) {
  setenv(name, fmt::to_string(value).c_str(), /*replace=*/1);
}

template <class Value>
void ExportIfUnset(const char* name, const Value& value) {
  setenv(name, fmt::to_string(value).c_str(), /*replace=*/0);
}

inline void Unset(const char* name) { unsetenv(name); }
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace gradbus::cli
