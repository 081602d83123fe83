// The one table behind the daemon's config file, variables and flags, and `gradbus config`.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "config/settings.h"

namespace gradbus::config {

struct Key {
  enum class Applies : uint8_t { kAtRestart, kAtOnce };

  // GRADBUS_CHUNK_SIZE for chunk-size.
  std::string variable() const;
  bool is_switch() const { return type == "BOOL"; }

  std::string_view section;
  std::string_view name;
  std::string_view type;
  std::string_view fallback;  // Empty if it is unset by default.
  Applies applies;
  std::string_view help;
  // Like the readers of config/values.h.
  std::string (*read)(std::string_view text, Settings& settings);
};

std::span<const Key> Keys();

// Takes any letter case, and _ for -. Throws, naming the nearest key, if there is none.
const Key& FindKey(std::string_view name);

}  // namespace gradbus::config
