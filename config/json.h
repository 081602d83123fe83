#pragma once

#include <yaml-cpp/emitter.h>

#include <string>

namespace gradbus::config {

// Any bytes as a JSON string, with its quotes.
inline std::string JsonString(const std::string& text) {
  YAML::Emitter json;
  json << YAML::DoubleQuoted << YAML::EscapeAsJson << text;
  return json.c_str();
}

}  // namespace gradbus::config
