#pragma once

#include <functional>
#include <string>

#include "gradbus.hpp"

namespace gradbus::cli {

// Uses the daemon as a trainer would. Failures are exceptions, with the client library's messages.
class SelfTest {
 public:
  static constexpr const char* kJobName = "gradbus doctor";

  // An empty `socket` is the usual search, which may start a private daemon.
  explicit SelfTest(const std::string& socket);

  // These sum over several ranks, check every element, and return what they did.
  std::string Reduce() const;
  // `inspect` runs after the sum, while the daemon still lists the group.
  std::string ReduceOnGpu(int ordinal, const std::function<void()>& inspect) const;
  std::string ReduceAcrossGpus(int count) const;

 private:
  const Client client_;
};

}  // namespace gradbus::cli
