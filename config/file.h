// Reads the daemon's YAML config file, and the PEM files that it names.
#pragma once

#include <string>

#include "base/tls_files.h"
#include "config/layers.h"

namespace gradbus::config {

inline constexpr const char* kSystemFile = "/etc/gradbus/gradbusd.yaml";

// Returns the file's settings. Throws kInvalidArgument unless it holds only keys with plain values.
Layer ReadFile(const std::string& path);

// Returns the line of a config file that gives `key` that value.
std::string FileLine(const std::string& key, const std::string& text);

// Returns the contents of the files. Throws kInvalidArgument if one cannot be read.
TlsFiles ReadTls(const TlsFiles& paths);

}  // namespace gradbus::config
