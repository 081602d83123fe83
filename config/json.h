#pragma once

#include <yaml-cpp/emitter.h>

#include <string>

namespace gradbus::config {

// Returns any bytes as a quoted JSON string.
inline std::string JsonString(const std::string& text) {
  YAML::Emitter json;
  json << YAML::DoubleQuoted << YAML::EscapeAsJson << text;
  return json.c_str();
}

}  // namespace gradbus::config
