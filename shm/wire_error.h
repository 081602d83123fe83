// Fixed-size forms of text and errors, for messages and shared memory.
#pragma once

#include <array>
#include <cstring>
#include <string>
#include <string_view>

#include "base/error.h"

namespace gradbus::shm {

// Text in a fixed field. It is cut to fit, and needs no terminator to be read safely.
template <size_t N>
struct Text {
  static Text Of(std::string_view text) {
    Text field;
    text.copy(field.bytes.data(), N);
    return field;
  }
  std::string str() const { return {bytes.data(), strnlen(bytes.data(), N)}; }

  std::array<char, N> bytes{};
};

// An Error as it lies in a message or in shared memory.
struct WireError {
  static WireError Of(const Error& error) {
    return {error.code(), error.ranks(), decltype(message)::Of(error.message())};
  }
  Error ToError() const { return {code, message.str(), ranks}; }

  ErrorCode code = ErrorCode::kOk;
  RankList ranks;
  Text<2008> message;
};
static_assert(sizeof(WireError) == 2048);

}  // namespace gradbus::shm
