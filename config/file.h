// The config file, which is YAML.
#pragma once

#include <string>

#include "config/layers.h"

namespace gradbus::config {

inline constexpr const char* kSystemFile = "/etc/gradbus/gradbusd.yaml";

// Throws kInvalidArgument if it cannot be read, or is anything but keys with plain values.
Layer ReadFile(const std::string& path);

// The line of a file that gives `key` that value.
std::string FileLine(const std::string& key, const std::string& text);

// The contents of a PEM file. Throws kInvalidArgument if it cannot be read.
std::string ReadPem(const std::string& path);

}  // namespace gradbus::config
