#pragma once

#include <functional>
#include <string>

#include "gradbus.hpp"

namespace gradbus::cli {

// Runs the reductions of `gradbus doctor` as a trainer would. It throws the library's errors.
class SelfTest {
 public:
  static constexpr const char* kJobName = "gradbus doctor";

  // Connects to `socket`. If that is empty it finds a daemon, and may start a private one.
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
