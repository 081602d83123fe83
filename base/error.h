// The one error type. Cold paths throw it; the C ABI and the daemon's event loop catch it.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <utility>

#include "base/ranks.h"

namespace gradbus {

// These values cross the socket and equal those of gradbus_status.
enum class ErrorCode : uint32_t {
  kOk = 0,
  kInvalidArgument = 2,
  kOutOfRange = 3,
  kMismatch = 4,
  kRankLost = 5,
  kDeadlineExceeded = 6,
  kDaemonUnavailable = 7,
  kDaemonLost = 8,
  kAborted = 9,
  kResourceExhausted = 10,
  kUnsupported = 11,
  kInternal = 12,
  kGpuFailed = 13,
};

// What a failure may have left partly written. These equal the values of gradbus_touched.
inline constexpr uint32_t kTouchedOutputs = 1;
inline constexpr uint32_t kTouchedAccumulators = 2;
inline constexpr uint32_t kTouchedEarlier = 4;

// Whether errors of this code say that a rank, a daemon or a GPU was lost, which a rejoin mends.
constexpr bool IsLoss(ErrorCode code) {
  return code == ErrorCode::kRankLost || code == ErrorCode::kDeadlineExceeded ||
         code == ErrorCode::kDaemonLost || code == ErrorCode::kGpuFailed;
}

class Error : public std::exception {
 public:
  Error(ErrorCode code, std::string message, RankList ranks = {}, uint32_t touched = 0)
      : code_(code), message_(std::move(message)), ranks_(ranks), touched_(touched) {}

  const char* what() const noexcept override { return message_.c_str(); }
  ErrorCode code() const { return code_; }
  const std::string& message() const { return message_; }
  // The ranks at fault, if any.
  const RankList& ranks() const { return ranks_; }
  // Only the client library sets this.
  uint32_t touched() const { return touched_; }

 private:
  ErrorCode code_;
  std::string message_;
  RankList ranks_;
  uint32_t touched_;
};

// Users' text goes through "{:?}", which quotes it and escapes whatever is not printable.
template <class... Args>
[[noreturn, gnu::cold]] void Throw(ErrorCode code, fmt::format_string<Args...> format,
                                   Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

std::string DescribeErrno(int error);

// Throws for a system call that failed with `error` while trying to do `action`.
[[noreturn]] void ThrowSystemError(int error, std::string_view action);

}  // namespace gradbus
