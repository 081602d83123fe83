#include "config/layers.h"

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>
#include <utf8_validity.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <map>

#include "base/error.h"
#include "base/user_path.h"

namespace gradbus::config {
namespace {

// Limits the report, or a file that is no config at all would fill the screen.
constexpr size_t kMaxErrors = 20;

class Resolver {
 public:
  Resolver() {
    for (const Key& key : Keys()) choices_[&key] = {{&key, std::string(key.fallback)}, ""};
  }

  void Add(const Layer& layer) {
    std::map<const Key*, const Entry*> seen;
    for (const Entry& entry : layer.entries) {
      try {
        const Key& key = FindKey(entry.name);
        const Value value = {&key, Canonical(key, entry.text, layer.folder), layer.source};
        const auto [earlier, first] = seen.emplace(&key, &entry);
        if (!first && choices_[&key].value.text != value.text) {
          Throw(ErrorCode::kInvalidArgument, "{} has another value at {}; keep one of them",
                key.name, earlier->second->place);
        }
        choices_[&key] = {value, entry.place};
      } catch (const Error& error) {
        errors_.push_back(fmt::format("{}: {}", entry.place, error.what()));
      }
    }
  }

  Resolved Finish() {
    if (errors_.empty()) {
      RequireTogether({"tls-cert", "tls-key", "tls-ca"});
      RequireTogether({"control-address", "control-tls-cert", "control-tls-key", "control-tls-ca"});
      if (ChoiceOf("single-node").value.text == "true" && IsSet("peer-port")) {
        errors_.push_back(fmt::format("{}: peer-port contradicts single-node; drop one of them",
                                      ChoiceOf("peer-port").place));
      }
    }
    errors_.resize(std::min(errors_.size(), kMaxErrors));
    if (!errors_.empty()) Throw(ErrorCode::kInvalidArgument, "{}", fmt::join(errors_, "\n"));
    Resolved resolved;
    for (const auto& [key, choice] : choices_) {
      if (!choice.value.text.empty()) key->read(choice.value.text, resolved.settings);
      resolved.values.push_back(choice.value);
    }
    return resolved;
  }

 private:
  struct Choice {
    Value value;
    std::string place;
  };

  static std::string Canonical(const Key& key, std::string_view text,
                               const std::string& folder) try {
    text = absl::StripAsciiWhitespace(text);
    if (text.empty()) return std::string(key.fallback);
    if (!utf8_range::IsStructurallyValid(text) || std::ranges::any_of(text, absl::ascii_iscntrl)) {
      Throw(ErrorCode::kInvalidArgument, "{:?} is not one line of UTF-8 text; retype it", text);
    }
    Settings scratch;
    const std::string canonical = key.read(text, scratch);
    // The loader searches for a library's bare name.
    const bool path =
        key.type == "PATH" || (key.type == "LIBRARY" && text.find('/') != std::string::npos);
    return path ? (std::filesystem::path(folder) / ExpandHome(canonical)).string() : canonical;
  } catch (const Error& error) {
    Throw(error.code(), "{}: {}", key.name, error.what());
  }

  const Choice& ChoiceOf(std::string_view name) const { return choices_.at(&FindKey(name)); }
  bool IsSet(std::string_view name) const { return !ChoiceOf(name).value.text.empty(); }

  void RequireTogether(std::initializer_list<std::string_view> names) {
    const auto is_set = [this](std::string_view name) { return IsSet(name); };
    const auto* given = std::ranges::find_if(names, is_set);
    const auto* missing = std::ranges::find_if_not(names, is_set);
    if (given == names.end() || missing == names.end()) return;
    const Choice& choice = ChoiceOf(*given);
    errors_.push_back(fmt::format("{0}: {1}{2} requires {1}{3}; set all of {4}, or none",
                                  choice.place, choice.value.source == Source::kFlag ? "--" : "",
                                  *given, *missing, fmt::join(names, ", ")));
  }

  std::map<const Key*, Choice> choices_;  // The keys lie in one array, so this is in their order.
  std::vector<std::string> errors_;
};

}  // namespace

Layer ReadVariables() {
  Layer layer = {Source::kVariable, {}, ""};
  for (const Key& key : Keys()) {
    const char* text = secure_getenv(key.variable().c_str());
    if (text != nullptr && *text != '\0')
      layer.entries.push_back({std::string(key.name), text, "$" + key.variable()});
  }
  return layer;
}

Resolved Resolve(std::initializer_list<Layer> layers) {
  Resolver resolver;
  for (const Layer& layer : layers) resolver.Add(layer);
  return resolver.Finish();
}

}  // namespace gradbus::config
