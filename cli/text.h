// Formats the daemon's reports, and the figures and phrases that they share.
#pragma once

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string>

#include "base/ranks.h"
#include "proto/control.pb.h"

namespace gradbus::cli {

// These format the reports of `gradbus status` and of `gradbus why`, which fits one screen and puts
// the most urgent group first. Names are quoted and escaped, so they cannot control a terminal.
std::string StatusText(const v1::GetStatusResponse& status, const std::string& socket);
std::string WhyText(const v1::DiagnoseResponse& diagnosis);
// Whether WhyText() calls any group stalled.
bool HasStall(const v1::DiagnoseResponse& diagnosis);

inline std::string Bytes(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  const int power = (std::bit_width(bytes) - 1) / 10;
  return fmt::format("{:.1f} {}", std::ldexp(bytes, -10 * power), kUnits.at(power - 1));
}

inline std::string Counted(uint64_t count, const char* noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

inline std::string Duration(double seconds) {
  if (seconds < 1) return fmt::format("{:.0f} ms", seconds * 1000);
  if (seconds < 120) return fmt::format("{:.1f} s", seconds);
  return seconds < 7200 ? fmt::format("{:.0f} min", seconds / 60)
                        : fmt::format("{:.1f} h", seconds / 3600);
}

template <class Numbers>
std::string Ranks(const Numbers& ranks) {
  RankSet set;
  for (const int rank : ranks) set.set(rank);
  return DescribeRanks(set);
}

inline std::string GroupTitle(const v1::Group& group) {
  return fmt::format(
      "group {:?}{}", group.name(),
      group.generation() > 1 ? fmt::format(", generation {}", group.generation()) : "");
}

inline std::string NonFiniteText(const v1::NonFinite& first) {
  return fmt::format("first non-finite gradient: from {}, in operation {}, {} ago",
                     Ranks(first.ranks()), first.operation(), Duration(first.seconds_ago()));
}

inline std::string OnNode(const std::string& node) {
  return node.empty() ? "" : " on node " + node;
}

}  // namespace gradbus::cli
