// Merges the layers of settings: defaults, file, variables, flags and `gradbus config set`.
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
  std::string place;  // Where it was written, for error messages.
};

struct Layer {
  Source source = Source::kDefault;
  std::vector<Entry> entries;
  std::string folder;  // Where its relative paths start, if not in the working directory.
};

struct Value {
  const Key* key = nullptr;
  std::string text;  // The canonical spelling, so equal values have equal text.
  Source source = Source::kDefault;
};

struct Resolved {
  Settings settings;
  std::vector<Value> values;  // In the order of Keys().
};

Layer ReadVariables();

// Lets each layer override those before it. Throws kInvalidArgument with a line for each invalid
// entry, even one that a later layer overrides.
Resolved Resolve(std::initializer_list<Layer> layers);

}  // namespace gradbus::config
