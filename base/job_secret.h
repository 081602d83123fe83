// A job's secret has one or two parts. The first comes from its ticket or its launcher. The second
// is its user's job key, which never leaves a node. With a key, the first part may be public.
#pragma once

#include <string>
#include <string_view>

namespace gradbus {

inline constexpr char kKeySeparator = '\n';

inline std::string WithKey(std::string_view first_part, std::string_view key) {
  return std::string(first_part).append(1, kKeySeparator).append(key);
}

// Returns the part of a secret that others may see, which is nothing unless it has a key.
inline std::string_view PublicPartOf(std::string_view secret) {
  const size_t separator = secret.find(kKeySeparator);
  return secret.substr(0, separator == std::string_view::npos ? 0 : separator);
}

// How to mend a job whose nodes differ in their keys.
inline constexpr const char* kJobKeyFix =
    "copy ~/.config/gradbus/job-key from one of the job's nodes to the others, or set "
    "GRADBUS_JOB_KEY to the same text on all of them";

}  // namespace gradbus
