#pragma once

#include <memory>
#include <string>

namespace gradbus::cli {

// Uses the daemon as a trainer would. Failures are exceptions, with the client library's messages.
class Trial {
 public:
  // An empty `socket` is the usual search, which may start a private daemon.
  explicit Trial(const std::string& socket);
  ~Trial();

  // These sum over several ranks, check every element, and return what they did.
  std::string Reduce() const;
  std::string ReduceOnGpu(int ordinal) const;
  std::string ReduceAcrossGpus(int count) const;

 private:
  struct Session;
  const std::unique_ptr<Session> session_;
};

}  // namespace gradbus::cli
