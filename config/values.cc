#include "config/values.h"

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>
#include <optional>
#include <ranges>
#include <utility>
#include <vector>

#include "base/error.h"

namespace gradbus::config {
namespace {

// Numbers are parsed as this type, which holds every 64-bit integer exactly.
using Number = long double;  // NOLINT(google-runtime-float)

struct Unit {
  std::string_view name;
  uint64_t factor;
};

constexpr uint64_t kKi = 1024;
constexpr std::array<Unit, 5> kBinaryUnits = {
    {{"B", 1}, {"KiB", kKi}, {"MiB", kKi << 10}, {"GiB", kKi << 20}, {"TiB", kKi << 30}}};
constexpr auto kOtherSizeUnits = std::to_array<Unit>({
    {"bytes", 1},
    {"Ki", kKi},
    {"Mi", kKi << 10},
    {"Gi", kKi << 20},
    {"Ti", kKi << 30},
    {"KB", 1'000},
    {"MB", 1'000'000},
    {"GB", 1'000'000'000},
    {"TB", 1'000'000'000'000},
});
constexpr std::array<Unit, 5> kTimeUnits = {
    {{"ms", 1}, {"s", 1'000}, {"m", 60'000}, {"h", 3'600'000}, {"d", 86'400'000}}};
constexpr auto kOtherTimeUnits = std::to_array<Unit>({
    {"msec", 1},
    {"millisecond", 1},
    {"milliseconds", 1},
    {"sec", 1'000},
    {"secs", 1'000},
    {"second", 1'000},
    {"seconds", 1'000},
    {"min", 60'000},
    {"mins", 60'000},
    {"minute", 60'000},
    {"minutes", 60'000},
    {"hr", 3'600'000},
    {"hour", 3'600'000},
    {"hours", 3'600'000},
    {"day", 86'400'000},
    {"days", 86'400'000},
});

template <class... Args>
[[noreturn]] void ThrowInvalid(fmt::format_string<Args...> format, Args&&... args) {
  Throw(ErrorCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

size_t EditDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 0; i < to.size(); ++i) {
      const bool same = absl::ascii_tolower(letter) == absl::ascii_tolower(to[i]);
      const size_t edits = std::min({row[i] + 1, row[i + 1] + 1, diagonal + (same ? 0 : 1)});
      diagonal = std::exchange(row[i + 1], edits);
    }
  }
  return row.back();
}

struct Quantity {
  Number number = 0;
  std::string_view digits;
  std::string_view unit;
};

// Takes a number and the letters after it off `rest`.
std::optional<Quantity> TakeQuantity(std::string_view& rest) {
  if (rest.starts_with('+')) rest.remove_prefix(1);
  Quantity quantity;
  const auto [end, error] =
      std::from_chars(rest.begin(), rest.end(), quantity.number, std::chars_format::fixed);
  if (error != std::errc() || !std::isfinite(quantity.number)) return std::nullopt;
  quantity.digits = {rest.begin(), end};
  rest = absl::StripLeadingAsciiWhitespace(rest.substr(quantity.digits.size()));
  quantity.unit = {rest.begin(), std::ranges::find_if_not(rest, absl::ascii_isalpha)};
  rest = absl::StripLeadingAsciiWhitespace(rest.substr(quantity.unit.size()));
  return quantity;
}

uint64_t FactorOf(const Quantity& quantity, std::span<const Unit> usual,
                  std::span<const Unit> others) {
  std::vector<std::string_view> names;
  for (const std::span<const Unit> units : {usual, others}) {
    for (const Unit& unit : units) {
      if (EditDistance(quantity.unit, unit.name) == 0) return unit.factor;
      names.push_back(unit.name);
    }
  }
  ThrowInvalid("{:?} is not a unit here; did you mean {}{}?", quantity.unit, quantity.digits,
               Nearest(quantity.unit, names));
}

template <class Spell>
uint64_t Within(std::string_view text, Number number, Bounds<uint64_t> bounds, Spell spell) {
  if (number >= bounds.min && number <= bounds.max) return std::round(number);
  ThrowInvalid("{} is not in range {} to {}; the nearest is {}", text, spell(bounds.min),
               spell(bounds.max), spell(number < bounds.min ? bounds.min : bounds.max));
}

std::string InLargestUnit(uint64_t amount, std::span<const Unit> units) {
  const Unit& unit = *std::ranges::find_if(
      units | std::views::reverse, [&](const Unit& each) { return amount % each.factor == 0; });
  return fmt::format("{}{}", amount / unit.factor, unit.name);
}

// Returns whether the number has no point. "1.024" can mean 1,024, so a count refuses it.
bool IsWhole(const Quantity& quantity) { return quantity.digits.find('.') == std::string::npos; }

}  // namespace

std::string_view Nearest(std::string_view text, std::span<const std::string_view> words) {
  return *std::ranges::min_element(words, {}, [&](auto word) { return EditDistance(text, word); });
}

std::string SizeText(uint64_t bytes) { return InLargestUnit(bytes, kBinaryUnits); }

std::string DurationText(Milliseconds duration) {
  return duration.count() == 0 ? "0s" : InLargestUnit(duration.count(), kTimeUnits);
}

std::string ReadCount(std::string_view text, Bounds<uint64_t> bounds, uint64_t& count) {
  const auto spell = [](uint64_t number) { return std::to_string(number); };
  std::string_view rest = text;
  const auto quantity = TakeQuantity(rest);
  if (!quantity || !IsWhole(*quantity) || !quantity->unit.empty() || !rest.empty()) {
    ThrowInvalid("{:?} is not a whole number; write one from {} to {}, in digits alone", text,
                 bounds.min, bounds.max);
  }
  return spell(count = Within(text, quantity->number, bounds, spell));
}

std::string ReadSize(std::string_view text, Bounds<uint64_t> bounds, uint64_t& bytes) {
  std::string_view rest = text;
  const auto quantity = TakeQuantity(rest);
  if (!quantity || !rest.empty() || (quantity->unit.empty() && !IsWhole(*quantity))) {
    ThrowInvalid("{:?} is not a size; write one like 256KiB or 1.5GiB, without separators", text);
  }
  const std::string unit = absl::AsciiStrToUpper(quantity->unit);
  if (unit == "K" || unit == "M" || unit == "G" || unit == "T") {
    ThrowInvalid("{0} could count in 1024s or in 1000s; write {1}{2}iB or {1}{2}B", text,
                 quantity->digits, unit);
  }
  const uint64_t factor = unit.empty() ? 1 : FactorOf(*quantity, kBinaryUnits, kOtherSizeUnits);
  return SizeText(bytes = Within(text, quantity->number * factor, bounds, SizeText));
}

std::string ReadDuration(std::string_view text, Bounds<Milliseconds> bounds,
                         Milliseconds& duration) {
  Number total = 0;
  std::string_view rest = text;
  bool first = true;
  do {
    const auto part = TakeQuantity(rest);
    const bool alone = first && rest.empty();
    if (!part || (!alone && (part->unit.empty() || part->number < 0))) {
      ThrowInvalid("{:?} is not a duration; write one like 500ms, 2.5s or 1m30s", text);
    }
    total +=
        part->number * (part->unit.empty() ? 1000 : FactorOf(*part, kTimeUnits, kOtherTimeUnits));
    first = false;
  } while (!rest.empty());
  const Bounds<uint64_t> ticks = {static_cast<uint64_t>(bounds.min.count()),
                                  static_cast<uint64_t>(bounds.max.count())};
  const auto spell = [](uint64_t count) { return DurationText(Milliseconds(count)); };
  duration = Milliseconds(Within(text, std::round(total), ticks, spell));
  return DurationText(duration);
}

std::string ReadSwitch(std::string_view text, bool& on) {
  static constexpr auto kWords = std::to_array<std::string_view>(
      {"true", "false", "yes", "no", "on", "off", "y", "n", "1", "0"});
  const std::string_view word = Nearest(text, kWords);
  on = (std::ranges::find(kWords, word) - kWords.begin()) % 2 == 0;
  if (EditDistance(text, word) != 0)
    ThrowInvalid("{:?} is neither true nor false; did you mean {}?", text, on);
  return fmt::to_string(on);
}

std::string ReadChoice(std::string_view text, std::span<const std::string_view> choices,
                       std::string& choice) {
  const std::string_view nearest = Nearest(text, choices);
  if (EditDistance(text, nearest) != 0) {
    ThrowInvalid("{:?} is none of {}; did you mean {}?", text, fmt::join(choices, ", "), nearest);
  }
  return choice = nearest;
}

std::string ReadEndpoint(std::string_view text, NetAddress& address) {
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos) {
    ThrowInvalid(
        "{:?} is not HOST:PORT; write one like 127.0.0.1:9464, or :9464 for every interface", text);
  }
  uint64_t port = 0;
  ReadCount(text.substr(colon + 1), {0, UINT16_MAX}, port);
  std::string host(text.substr(0, colon));
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const auto found = NetAddress::Resolve(host.empty() ? "0.0.0.0" : host);
  if (!found) ThrowInvalid("{:?} is no address and no host name; write one like 127.0.0.1", host);
  address = {found->host, static_cast<uint16_t>(port)};
  return format_as(address);
}

}  // namespace gradbus::config
