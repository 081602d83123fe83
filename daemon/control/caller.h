#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace gradbus::control {

// Says who has made a call to the control service.
struct Caller {
  bool Sees(uint32_t owner) const { return administrator || owner == user; }
  std::string title() const {
    return user ? "user " + std::to_string(*user) : "an administrator over TCP";
  }
  bool operator==(const Caller&) const = default;

  std::optional<uint32_t> user;  // Over TCP there is none.
  bool administrator = false;
};

}  // namespace gradbus::control
