// Parsers for values as people type them. Each stores the value and returns its canonical spelling,
// or throws kInvalidArgument with the nearest valid value.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/net_address.h"

namespace gradbus::config {

template <class T>
struct Bounds {
  T min;
  T max;
};

std::string ReadCount(std::string_view text, Bounds<uint64_t> bounds, uint64_t& count);
// Reads "64MiB", "64 mib", "1.5GB" or a number of bytes.
std::string ReadSize(std::string_view text, Bounds<uint64_t> bounds, uint64_t& bytes);
// Reads "500ms", "1m30s", "2 hours" or a number of seconds.
std::string ReadDuration(std::string_view text, Bounds<Milliseconds> bounds,
                         Milliseconds& duration);
std::string ReadSwitch(std::string_view text, bool& on);
std::string ReadChoice(std::string_view text, std::span<const std::string_view> choices,
                       std::string& choice);
// Reads "HOST:PORT", or ":PORT" for every interface. It may wait for a name server.
std::string ReadEndpoint(std::string_view text, NetAddress& address);

std::string SizeText(uint64_t bytes);
std::string DurationText(Milliseconds duration);

// Returns the first of `words` with the smallest edit distance from `text`.
std::string_view Nearest(std::string_view text, std::span<const std::string_view> words);

}  // namespace gradbus::config
