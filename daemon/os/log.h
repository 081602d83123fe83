// The daemon's log, on standard error. Any thread may write to it, and none ever waits for its
// reader.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace gradbus {

enum class LogLevel : uint8_t { kInfo, kWarning, kError };

// These take the values of the keys log-format and log-level.
void OpenLog(std::string_view format);
void SetLogLevel(const std::string& level);

void Log(LogLevel level, std::string_view line);
// Waits a moment for the lines so far to be written. Call it before the process exits.
void FlushLog();

template <class... Args>
void LogInfo(fmt::format_string<Args...> format, Args&&... args) {
  Log(LogLevel::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace gradbus
