// The table of settings, from which the config file, variables, flags and `gradbus config` derive.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "config/settings.h"

namespace gradbus::config {

struct Key {
  enum class Applies : uint8_t { kAtRestart, kAtOnce };

  // Returns the key's environment variable, such as GRADBUS_CHUNK_SIZE for chunk-size.
  std::string variable() const;
  bool is_switch() const { return type == "BOOL"; }

  std::string_view section;
  std::string_view name;
  std::string_view type;
  std::string_view fallback;  // The default; empty if the key is unset by default.
  Applies applies;
  std::string_view help;
  // Parses `text` into `settings` and returns its canonical spelling, as in config/values.h.
  std::string (*read)(std::string_view text, Settings& settings);
};

std::span<const Key> Keys();

// Finds a key in any letter case, with _ for -. Throws, naming the nearest key, if there is none.
const Key& FindKey(std::string_view name);

}  // namespace gradbus::config
