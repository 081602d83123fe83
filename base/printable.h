#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>

namespace gradbus {

// Returns another daemon's text as one short line that is safe to print.
inline std::string Printable(std::string_view text) {
  // This fits in an error message for a client.
  constexpr size_t kLongest = 1800;
  text = text.substr(0, kLongest);
  if (std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~'; }))
    return std::string(text);
  const std::string quoted = fmt::format("{:?}", text);
  // A gradbusd has already escaped its users' text, which must not be escaped twice.
  const auto added = std::ranges::count_if(text, [](char c) { return c == '"' || c == '\\'; });
  return quoted.size() == text.size() + 2 + added ? std::string(text) : quoted;
}

}  // namespace gradbus
