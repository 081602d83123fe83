// Encodes the messages between engines, which are plain values laid end to end.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "base/error.h"

namespace gradbus::engine {

template <class... Values>
std::string Pack(const Values&... values) {
  static_assert((std::is_trivially_copyable_v<Values> && ...));
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
  return bytes;
}

// Hashes with FNV-1a, since the libraries' hashes may differ from one node's build to the next.
inline uint64_t DigestOf(std::span<const std::byte> bytes) {
  uint64_t digest = 0xCBF29CE484222325;
  for (const std::byte byte : bytes)
    digest = (digest ^ static_cast<uint64_t>(byte)) * 0x100000001B3;
  return digest;
}

[[noreturn]] inline void ThrowBadMessage() {
  Throw(ErrorCode::kUnsupported,
        "another node sent what this one cannot read; run the same gradbusd on every node");
}

// Reads `values` from the front of `bytes`, and removes them from it.
template <class... Values>
void Unpack(std::string_view& bytes, Values&... values) {
  static_assert((std::is_trivially_copyable_v<Values> && ...));
  if (bytes.size() < (sizeof(values) + ...)) ThrowBadMessage();
  ((std::memcpy(static_cast<void*>(&values), bytes.data(), sizeof(values)),
    bytes.remove_prefix(sizeof(values))),
   ...);
}

template <class T>
T UnpackAs(std::string_view bytes) {
  T value{};
  Unpack(bytes, value);
  return value;
}

}  // namespace gradbus::engine
