#pragma once

#include <cstdint>
#include <map>
#include <string_view>

#include "base/clock.h"
#include "daemon/os/log.h"

namespace gradbus {

// Logs what clients cause, but only so much for each user, who could otherwise fill the disk and
// bury the others' lines. Only the event loop calls it.
class RateLimitedLog {
 public:
  void Warn(uint32_t user, std::string_view line) {
    const Time now = Clock::now();
    if (now >= window_end_) {
      window_end_ = now + kWindow;
      lines_.clear();
    }
    const int lines = ++lines_[user];
    if (lines <= kMaxLines) Log(LogLevel::kWarning, line);
    if (lines == kMaxLines) {
      Log(LogLevel::kWarning,
          fmt::format("user {} has caused {} lines in {} s; leaving the rest of that time's out",
                      user, kMaxLines, kWindow.count()));
    }
  }

 private:
  static constexpr std::chrono::seconds kWindow{10};
  static constexpr int kMaxLines = 200;

  Time window_end_;
  std::map<uint32_t, int> lines_;
};

}  // namespace gradbus
