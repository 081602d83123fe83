// Settings come in layers, each of which overrides those before it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "config/keys.h"

namespace gradbus::config {

enum class Source : uint8_t { kDefault, kFile, kVariable, kFlag, kSet };

// One key as somebody wrote it, unchecked.
struct Entry {
  std::string name;
  std::string text;   // Empty for the default.
  std::string place;  // Begins a message about it.
};

struct Layer {
  Source source = Source::kDefault;
  std::vector<Entry> entries;
  std::string folder;  // Where its relative paths start, if not in the working directory.
};

struct Value {
  const Key* key = nullptr;
  std::string text;  // In its usual spelling, so equal values have equal text.
  Source source = Source::kDefault;
};

struct Resolved {
  Settings settings;
  std::vector<Value> values;  // In the order of Keys().
};

Layer ReadVariables();

// Throws kInvalidArgument, with a line for each fault, even if a later layer overrides it.
Resolved Resolve(std::initializer_list<Layer> layers);

}  // namespace gradbus::config
