#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>

namespace gradbus {

// Another daemon's text, as one short and harmless line.
inline std::string Printable(std::string_view text) {
  // What a client can be told.
  constexpr size_t kLongest = 1800;
  text = text.substr(0, kLongest);
  const std::string quoted = fmt::format("{:?}", text);
  // A true daemon has escaped its users' text already, so it would gain only backslashes.
  const auto added = std::ranges::count_if(text, [](char c) { return c == '"' || c == '\\'; });
  return quoted.size() == text.size() + 2 + added ? std::string(text) : quoted;
}

}  // namespace gradbus
